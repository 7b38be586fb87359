"""`data=image_folder`: a folder of images for each class."""

import contextlib
import hashlib
import math
import os
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import Field
from rich.console import Console
from rich.progress import track
from torch import Tensor
from torch.utils.data import Dataset

from shoal.models.huggingface.files import PROCESSOR_FILE, ImageProcessor
from shoal.strategies.errors import ShoalError, ShoalWarning, plural
from shoal.trainer.config.components import with_attributes
from shoal.trainer.config.schema import Count
from shoal.trainer.data import image_io
from shoal.trainer.data.class_folders import Classes, find_images, find_images_to_score
from shoal.trainer.data.files import cache_folder, find_files
from shoal.trainer.data.holdout import HoldOutBy

_CHECKED_FOLDER = "checked-images-v1"
_CHECK_BATCH = 1024
_MAX_REPORTED = 10
_ASSET_ARGUMENTS = {"processor": PROCESSOR_FILE}


class Images(Dataset[tuple[Tensor, int]]):
    """Labelled image files, each decoded and cropped when it is read.

    With `min_crop=None` there is no augmentation: each image gives its largest central square. A
    model's `processor` normalises the values and, at its own size, also makes that central crop.
    """

    modality = "images"

    def __init__(
        self,
        classes: Classes,
        size: int,
        max_pixels: int,
        min_crop: float | None,
        flip: bool,
        processor: ImageProcessor | None,
        training: bool,
    ) -> None:
        self.processor = processor
        self.classes = list(classes)
        self.num_classes = len(classes)
        # Arrays, since reference counting would make each forked loader worker copy a list.
        self.paths = np.array([os.fsencode(path) for paths in classes.values() for path in paths])
        self.labels = np.repeat(range(len(classes)), [len(paths) for paths in classes.values()])
        self.size, self.max_pixels = size, max_pixels
        self.min_crop, self.flip, self.training = min_crop, flip, training

    def __len__(self) -> int:
        return len(self.paths)

    def fingerprint(self) -> str:
        """Hashes the labels and the file sizes. Decoded pixels can differ between machines."""
        sizes = np.array([os.stat(path).st_size for path in self.paths], np.int64)
        return hashlib.sha256(sizes.tobytes() + self.labels.tobytes()).hexdigest()

    def assets(self) -> dict[str, str]:
        return {PROCESSOR_FILE: self.processor.definition} if self.processor else {}

    def notices(self) -> list[str]:
        if self.processor is None or self.processor.size == self.size:
            return []
        return [
            f"data.image_size={self.size}, but the processor's own is {self.processor.size}, and "
            f"an export keeps that. Resize images to {self.size} when you use the exported model."
        ]

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        path, label = os.fsdecode(self.paths[index]), int(self.labels[index])
        is_random = self.training and self.min_crop is not None
        if self.processor and self.processor.size == self.size and not is_random:
            whole = image_io.read_image(path, self.max_pixels, min_side=self.max_pixels)
            return self.processor(whole, resize=True), label
        min_side = math.ceil(self.size / math.sqrt(min(self.min_crop or 1, 0.75)))
        image = image_io.read_image(path, self.max_pixels, min_side)
        if is_random:
            image = image_io.random_crop(image, self.size, self.min_crop or 1, self.flip)
        else:
            image = image_io.centre_crop(image, self.size, whole=self.min_crop is None)
        pixels = (
            self.processor(image, resize=False) if self.processor else image_io.to_tensor(image)
        )
        return pixels, label


def _load_processor(name: str | None) -> ImageProcessor | None:
    try:
        return None if name is None else ImageProcessor(name)
    except Exception as error:  # from the hub, the file system or transformers
        reason = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
        raise ShoalError(
            f"Cannot load data.processor={name}: {reason}.\nName a Hugging Face model or a folder "
            f"with a {PROCESSOR_FILE}, or try data.processor=null."
        ) from error


def _cache_key(paths: Sequence[Path], max_pixels: int) -> str:
    """Hashes the files' paths, sizes and times, to recognise images that have been checked."""
    digest = hashlib.sha256(str(max_pixels).encode())
    for path in paths:
        with contextlib.suppress(OSError):  # reading it will say what is wrong
            stat = path.stat()
            digest.update(f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}".encode())
        digest.update(os.fsencode(path.absolute()))
    return digest.hexdigest()[:32]


def _check_all(paths: Sequence[Path], max_pixels: int, cache: Path) -> None:
    """Decodes each image once, so that a bad one ends a run before its first step, not hours in."""
    marker = cache / _CHECKED_FOLDER / _cache_key(paths, max_pixels)
    if marker.exists():
        return

    def error_of(path: Path) -> str | None:
        try:
            image_io.read_image(path, max_pixels, min_side=1)
        except ShoalError as error:
            return str(error)
        return None

    console = Console()
    if not console.is_terminal:
        print(f"Checking {plural(len(paths), 'image')}.", flush=True)
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        groups = (
            paths[start : start + _CHECK_BATCH] for start in range(0, len(paths), _CHECK_BATCH)
        )
        results = (result for group in groups for result in pool.map(error_of, group))
        shown = track(
            results, "Checking images", len(paths), console=console, disable=not console.is_terminal
        )
        errors = [text.rpartition("\n") for text in shown if text is not None]
    if errors:
        lines = [cause for cause, _, _ in errors[:_MAX_REPORTED]]
        lines += (
            [f"... and {len(errors) - _MAX_REPORTED:,} more."] if errors[_MAX_REPORTED:] else []
        )
        raise ShoalError("\n".join([*lines, *dict.fromkeys(fix for _, _, fix in errors)]))
    with contextlib.suppress(OSError):  # without the marker, the next run just checks again
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.touch()


@with_attributes(asset_arguments=_ASSET_ARGUMENTS)
def images_to_score(
    path: str,
    classes: list[str] | None = None,
    image_size: Count = 224,
    augment: bool = True,
    max_pixels: Count = 120_000_000,
    check: bool = True,
    cache_dir: str | None = None,
    processor: str | None = None,
) -> tuple[Images, Images]:
    """Loads all the images for `shoal eval`, as both the training and the validation set.

    `augment` says how the model was trained, which decides the crop.
    """
    found = find_images_to_score(path, classes)
    if check:
        every = sorted(image for paths in found.values() for image in paths)
        _check_all(every, max_pixels, cache_folder(cache_dir))
    images = Images(
        found,
        image_size,
        max_pixels,
        1.0 if augment else None,
        False,
        _load_processor(processor),
        training=False,
    )
    return images, images


def images_to_predict(
    path: str,
    image_size: Count = 224,
    augment: bool = True,
    max_pixels: Count = 120_000_000,
    processor: str | None = None,
) -> Iterator[tuple[str, Tensor]]:
    """Yields each image under `path` with its file's name, prepared as for validation."""
    files = find_files(path, "data.path")
    found = [file for file in files if file.suffix.lower() in image_io.SUFFIXES]
    if others := sorted(set(files) - set(found)):
        text = f"Left out: {plural(len(others), 'file')} of another type, such as {others[0]}."
        warnings.warn(text, ShoalWarning, stacklevel=1)
    crop = 1.0 if augment else None
    images = Images(
        {"": found}, image_size, max_pixels, crop, False, _load_processor(processor), False
    )
    return ((str(file), images[index][0]) for index, file in enumerate(found))


@with_attributes(
    asset_arguments=_ASSET_ARGUMENTS, for_scoring=images_to_score, for_predicting=images_to_predict
)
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
    processor: str | None = None,
    hold_out_by: HoldOutBy = "content",
) -> tuple[Images, Images]:
    """Returns the training and validation images. With `check`, each is decoded once first."""
    if path is None:
        raise ShoalError(
            "data=image_folder needs data.path.\nTry data.path=FOLDER, with a folder per class."
        )
    train, val = find_images(path, val_path, val_fraction, seed, hold_out_by)
    if check:
        every = sorted(image for part in (train, val) for paths in part.values() for image in paths)
        _check_all(every, max_pixels, cache_folder(cache_dir))
    settings = (
        image_size,
        max_pixels,
        min_crop if augment else None,
        flip,
        _load_processor(processor),
    )
    return Images(train, *settings, training=True), Images(val, *settings, training=False)
