"""Decodes, crops and normalises images."""

import contextlib
import math
import random
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError
from torch import Tensor

from shoal.strategies.errors import ShoalError

FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF")
SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff"}
    | {".ppm", ".pgm", ".pbm", ".pnm", ".avif"}
)
_MEAN = np.array([0.485, 0.456, 0.406], np.float32) * 255  # ImageNet's, as is usual
_STD = np.array([0.229, 0.224, 0.225], np.float32) * 255
_CENTRE_FRACTION = 0.875  # of the shorter side, in validation
_MAX_ASPECT = 4 / 3  # of a random crop


def _eight_bit(image: Image.Image) -> Image.Image:
    """Rescales an image to 8 bits. Pillow's conversion clips, which turns a 16-bit image white."""
    values = np.nan_to_num(np.asarray(image, np.float32))
    top = 65535.0
    has_range = image.mode == "I" and image.format in ("PPM", "PNG")  # Pillow scales it to 16 bits
    if image.mode in ("I", "F") and not has_range:
        ranges = (1.0, 255.0, 65535.0) if image.mode == "F" else (255.0, 65535.0)
        top = next((limit for limit in ranges if values.max() <= limit), float(values.max()))
    return Image.fromarray((values.clip(0, top) * (255 / top)).round().astype(np.uint8))


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "F" or image.mode.startswith("I"):
        image = _eight_bit(image)
    if image.has_transparency_data:  # what is under a transparent pixel is arbitrary
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")


def read_image(path: str | Path, max_pixels: int, min_side: int) -> Image.Image:
    """Reads an image, upright and in RGB. A JPEG may be scaled down, but not below `min_side`."""
    Image.init()
    formats = [name for name in FORMATS if name in Image.OPEN]
    Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS and max(Image.MAX_IMAGE_PIXELS, max_pixels)
    too_large = ShoalError(
        f"{path} has more than data.max_pixels={max_pixels} pixels.\n"
        "Scale it down, or raise that limit."
    )
    try:
        # Given a path, Pillow memory-maps an uncompressed TIFF, and garbles it if it is rotated.
        with open(path, "rb") as file, Image.open(file, formats=formats) as image:
            if image.width * image.height > max_pixels:
                raise too_large
            image.draft(None, (min_side, min_side))
            image.load()
            with contextlib.suppress(Exception):  # damaged metadata does not spoil the pixels
                ImageOps.exif_transpose(image, in_place=True)
            return _as_rgb(image)
    except ShoalError:
        raise
    except Image.DecompressionBombError:
        raise too_large from None
    except Exception as error:  # each of Pillow's decoders has errors of its own
        reason = getattr(error, "strerror", None) or error
        if isinstance(error, UnidentifiedImageError):
            reason = "its format is unknown" if Path(path).stat().st_size else "it is empty"
        raise ShoalError(
            f"{path} cannot be read as an image: {reason}.\nReplace it, or remove it."
        ) from error


def random_crop(image: Image.Image, size: int, min_crop: float, flip: bool) -> Image.Image:
    """Crops at random to at least `min_crop` of the area, and resizes to a square."""
    area = image.width * image.height * random.uniform(min_crop, 1)
    aspect = _MAX_ASPECT ** random.uniform(-1, 1)
    width, height = (
        min(image.width, math.sqrt(area * aspect)),
        min(image.height, math.sqrt(area / aspect)),
    )
    left, top = random.uniform(0, image.width - width), random.uniform(0, image.height - height)
    box = (left, top, min(left + width, image.width), min(top + height, image.height))
    image = image.resize((size, size), Image.Resampling.BILINEAR, box)
    return ImageOps.mirror(image) if flip and random.random() < 0.5 else image


def centre_crop(image: Image.Image, size: int, whole: bool) -> Image.Image:
    """Crops and resizes a central square: the largest if `whole`, or else 87.5% of its side."""
    side = min(image.size) * (1 if whole else _CENTRE_FRACTION)
    left, top = (image.width - side) / 2, (image.height - side) / 2
    return image.resize(
        (size, size), Image.Resampling.BILINEAR, (left, top, left + side, top + side)
    )


def to_tensor(image: Image.Image) -> Tensor:
    """Returns a tensor (3, height, width), normalised with ImageNet's statistics."""
    return torch.from_numpy((np.asarray(image, np.float32) - _MEAN) / _STD).permute(2, 0, 1)
