"""`data=fashion_mnist`: Zalando Research's 70,000 labelled pictures of clothes (MIT licence)."""

import gzip
import hashlib
import http.client
import math
import struct
import urllib.request
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset

from shoal.strategies.errors import ShoalError
from shoal.trainer.config.schema import Count
from shoal.trainer.data import image_io
from shoal.trainer.data.files import cache_folder, missing
from shoal.trainer.system.files import partial_file

_URL = "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion"
_DEBIAN = Path("/usr/share/datasets/fashion-mnist")
# Checksums of the unpacked files, since mirrors compress them differently.
_SHA256 = {
    "train-images-idx3-ubyte": "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
    "train-labels-idx1-ubyte": "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
    "t10k-images-idx3-ubyte": "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
    "t10k-labels-idx1-ubyte": "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
}
_MAX_BYTES = 1 << 26  # more than any of the files has
_CLASSES = (
    "top",
    "trouser",
    "pullover",
    "dress",
    "coat",
    "sandal",
    "shirt",
    "sneaker",
    "bag",
    "ankle boot",
)
_UNPACKING_ERRORS = (OSError, EOFError, zlib.error)

Array = np.ndarray[Any, Any]


class Clothes(Dataset[tuple[Tensor, int]]):
    """One split of Fashion-MNIST, as RGB images of `size` pixels a side."""

    modality = "images"
    classes = _CLASSES
    num_classes = len(_CLASSES)

    def __init__(self, images: Array, labels: Array, size: int, augment: bool) -> None:
        self.images, self.labels, self.size, self.augment = images, labels, size, augment

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        image = Image.fromarray(self.images[index])
        if self.augment:
            image = image_io.random_crop(image, self.size, min_crop=0.8, flip=True)
        else:
            image = image_io.centre_crop(image, self.size, whole=True)
        return image_io.to_tensor(image.convert("RGB")), int(self.labels[index])


def _download(name: str, url: str, folder: Path) -> None:
    source = f"{url.rstrip('/')}/{name}.gz"
    print(f"Downloading {source}", flush=True)
    fix = "Put the four IDX files in a folder, and name it as data.path."
    try:
        with urllib.request.urlopen(source, timeout=30) as response, gzip.open(response) as stream:
            content = stream.read(_MAX_BYTES)
    except (*_UNPACKING_ERRORS, ValueError, http.client.HTTPException) as error:
        raise ShoalError(f"Cannot download {source}: {error}.\n{fix}") from error
    if hashlib.sha256(content).hexdigest() != _SHA256[name]:
        raise ShoalError(f"{source} does not have the expected checksum.\n{fix}")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with partial_file(folder / name) as partial:
            partial.write_bytes(content)
    except OSError as error:
        raise ShoalError(
            f"Cannot write in {folder}: {error.strerror}.\nTry data.cache_dir=FOLDER."
        ) from error


def _find(folder: Path, name: str) -> Path:
    """Finds an IDX file, also in torchvision's folders or as some unpackers rename it."""
    places = (folder, folder / "raw", folder / "FashionMNIST" / "raw")
    stems = (name, name.replace("-idx", ".idx"))
    paths = (place / f"{stem}{end}" for place in places for stem in stems for end in ("", ".gz"))
    if path := next((path for path in paths if path.is_file()), None):
        return path
    raise ShoalError(
        f"{folder} has no {name}.gz.\nName the folder of the four IDX files as data.path, or leave "
        "it out to download them."
    )


def _read_idx(path: Path, dims: int) -> Array:
    try:
        content = path.read_bytes()
        if content.startswith(b"\x1f\x8b"):
            content = gzip.decompress(content)
        magic, *shape = struct.unpack_from(f">{1 + dims}I", content)
    except (*_UNPACKING_ERRORS, struct.error) as error:
        raise ShoalError(f"Cannot read {path}: {error}.\nFetch it again.") from error
    start = 4 + 4 * dims
    if magic != 0x800 + dims or len(content) != start + math.prod(shape):
        raise ShoalError(f"{path} is not a whole IDX file of bytes.\nFetch it again.")
    return np.frombuffer(content, np.uint8, offset=start).reshape(shape)


def _read_part(folder: Path, part: str, size: int, augment: bool) -> Clothes:
    images = _read_idx(_find(folder, f"{part}-images-idx3-ubyte"), 3)
    labels = _read_idx(path := _find(folder, f"{part}-labels-idx1-ubyte"), 1)
    if len(labels) != len(images) or labels.max(initial=0) >= len(_CLASSES):
        raise ShoalError(
            f"{path} does not hold a label from 0 to 9 for each of the {len(images):,} images.\n"
            "Fetch the files again."
        )
    return Clothes(images, labels, size, augment)


def load_fashion_mnist(
    path: str | None = None,
    image_size: Count = 32,
    augment: bool = False,
    url: str | None = None,
    cache_dir: str | None = None,
) -> tuple[Clothes, Clothes]:
    """Returns the training set, and the test set to validate on.

    Without `path`, it uses Debian's copy if there is one and no `url`, or else a cached download.
    """
    if path is not None:
        if not (folder := Path(path).expanduser()).exists():
            raise missing(path, "data.path")
    elif url is None and _DEBIAN.is_dir():
        folder = _DEBIAN
    else:
        folder = cache_folder(cache_dir) / "fashion-mnist"
        for name in _SHA256:
            if not (folder / name).exists():
                _download(name, url or _URL, folder)
    return _read_part(folder, "train", image_size, augment), _read_part(
        folder, "t10k", image_size, False
    )
