"""Decodes an image as a viewer shows it: upright, on white, in 8 bits."""

from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageOps

from pixelaudit.core.arrays import Pixels
from pixelaudit.core.errors import one_line
from pixelaudit.data.dataset import UnreadableError

MAX_PIXELS = 150_000_000
_FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF")
# HEIC cannot be read, but such photographs must be listed as errors and not passed over.
SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jfif", ".webp", ".bmp", ".gif", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm", ".avif", ".heic"),
)
_FAILURES = (OSError, ValueError, SyntaxError, Image.DecompressionBombError)


def read_image(path: Path | BinaryIO) -> Pixels:
    try:
        with Image.open(path, formats=_FORMATS) as opened:
            if opened.width * opened.height > MAX_PIXELS:
                raise UnreadableError(f"past the limit of {MAX_PIXELS:,} pixels")
            return as_viewed(opened)
    except _FAILURES as error:
        raise UnreadableError(f"not a readable image ({one_line(error)})") from error


def upright_size(path: Path | BinaryIO) -> tuple[int, int] | None:
    try:
        with Image.open(path, formats=_FORMATS) as image:
            on_its_side = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
            return image.size if on_its_side else (image.height, image.width)
    except _FAILURES:
        return None


def as_viewed(image: Image.Image) -> Pixels:
    image = ImageOps.exif_transpose(image)
    if image.mode == "F":
        raise ValueError("floating-point pixels have no fixed range; save it in 8 or 16 bits")
    if image.mode.startswith("I"):
        values = np.asarray(image)
        if values.min() < 0 or values.max() > 65535:
            raise ValueError("32-bit pixels have no fixed range; save it in 8 or 16 bits")
        return np.atleast_3d(np.array(np.rint(values / 257), np.uint8))
    grey = image.mode in ("1", "L", "LA")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.atleast_3d(np.array(image.convert("L" if grey else "RGB")))
