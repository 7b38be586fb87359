"""`data=image_folder`: a folder of images for each class."""

import contextlib
import hashlib
import math
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import Field
from rich.console import Console
from rich.progress import track
from torch import Tensor
from torch.utils.data import Dataset

from shoal.strategies.errors import ShoalError, plural
from shoal.trainer.config.components import with_attributes
from shoal.trainer.config.schema import Count
from shoal.trainer.data import image_io
from shoal.trainer.data.class_folders import Classes, find_images, find_images_to_score
from shoal.trainer.data.files import cache_folder

_CHECKS = "checked-images-v1"
_AT_ONCE = 1024
_NAMED = 10


class Images(Dataset[tuple[Tensor, int]]):
    modality = "images"

    def __init__(
        self,
        classes: Classes,
        size: int,
        max_pixels: int,
        min_crop: float | None,
        flip: bool,
        training: bool,
    ) -> None:
        self.classes = list(classes)
        self.num_classes = len(classes)
        # Arrays, as each loader worker would come to copy a list of a million objects.
        self.paths = np.array([os.fsencode(path) for paths in classes.values() for path in paths])
        self.labels = np.repeat(range(len(classes)), [len(paths) for paths in classes.values()])
        self.size, self.max_pixels = size, max_pixels
        self.min_crop, self.flip, self.training = min_crop, flip, training

    def __len__(self) -> int:
        return len(self.paths)

    def fingerprint(self) -> str:
        """Of the labels and the files' sizes, as decoders can differ in the last bit."""
        sizes = np.array([os.stat(path).st_size for path in self.paths], np.int64)
        return hashlib.sha256(sizes.tobytes() + self.labels.tobytes()).hexdigest()

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        least_side = math.ceil(self.size / math.sqrt(min(self.min_crop or 1, 0.75)))
        image = image_io.read_image(os.fsdecode(self.paths[index]), self.max_pixels, least_side)
        if self.training and self.min_crop is not None:
            image = image_io.random_crop(image, self.size, self.min_crop, self.flip)
        else:
            image = image_io.centre_crop(image, self.size, whole=self.min_crop is None)
        return image_io.to_tensor(image), int(self.labels[index])


def _stamp(paths: Sequence[Path], max_pixels: int) -> str:
    digest = hashlib.sha256(str(max_pixels).encode())
    for path in paths:
        with contextlib.suppress(OSError):  # reading it will say what is wrong
            stat = path.stat()
            digest.update(f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}".encode())
        digest.update(os.fsencode(path.absolute()))
    return digest.hexdigest()[:32]


def _check_all(paths: Sequence[Path], max_pixels: int, cache: Path) -> None:
    """Decodes each image once, so that a bad one ends a run before its first step, not hours in."""
    mark = cache / _CHECKS / _stamp(paths, max_pixels)
    if mark.exists():
        return

    def fault(path: Path) -> str | None:
        try:
            image_io.read_image(path, max_pixels, least_side=1)
        except ShoalError as error:
            return str(error)
        return None

    console = Console()
    if not console.is_terminal:
        print(f"Checking {plural(len(paths), 'image')}.", flush=True)
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        groups = (paths[start : start + _AT_ONCE] for start in range(0, len(paths), _AT_ONCE))
        results = (result for group in groups for result in pool.map(fault, group))
        shown = track(
            results, "Checking images", len(paths), console=console, disable=not console.is_terminal
        )
        faults = [text.rpartition("\n") for text in shown if text is not None]
    if faults:
        lines = [cause for cause, _, _ in faults[:_NAMED]]
        lines += [f"... and {len(faults) - _NAMED:,} more."] if faults[_NAMED:] else []
        raise ShoalError("\n".join([*lines, *dict.fromkeys(fix for _, _, fix in faults)]))
    with contextlib.suppress(OSError):  # with nowhere to note it, the check is merely repeated
        mark.parent.mkdir(parents=True, exist_ok=True)
        mark.touch()


def images_to_score(
    path: str,
    classes: list[str] | None = None,
    image_size: Count = 224,
    augment: bool = True,
    max_pixels: Count = 120_000_000,
    check: bool = True,
    cache_dir: str | None = None,
) -> tuple[Images, Images]:
    """All of the images as validation data, twice. `augment` says how the model was trained."""
    found = find_images_to_score(path, classes)
    if check:
        every = sorted(image for paths in found.values() for image in paths)
        _check_all(every, max_pixels, cache_folder(cache_dir))
    images = Images(found, image_size, max_pixels, 1.0 if augment else None, False, training=False)
    return images, images


@with_attributes(for_scoring=images_to_score)
def load_image_folder(
    path: str | None = None,
    val_path: str | None = None,
    image_size: Count = 224,
    augment: bool = True,
    min_crop: Annotated[float, Field(gt=0, le=1)] = 0.08,
    flip: bool = True,
    max_pixels: Count = 120_000_000,
    check: bool = True,
    cache_dir: str | None = None,
    val_fraction: float = 0.1,
    seed: int = 0,
) -> tuple[Images, Images]:
    if path is None:
        raise ShoalError(
            "data=image_folder needs data.path.\nTry data.path=FOLDER, with a folder per class."
        )
    train, val = find_images(path, val_path, val_fraction, seed)
    if check:
        every = sorted(image for part in (train, val) for paths in part.values() for image in paths)
        _check_all(every, max_pixels, cache_folder(cache_dir))
    settings = (image_size, max_pixels, min_crop if augment else None, flip)
    return Images(train, *settings, training=True), Images(val, *settings, training=False)
