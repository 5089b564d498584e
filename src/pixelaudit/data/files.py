"""Decodes an image file as a viewer shows it: upright, on white, in 8 bits."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from PIL import ExifTags, Image

from pixelaudit.core.arrays import Pixels
from pixelaudit.core.errors import UnreadableError, one_line
from pixelaudit.data.depth import UNSTATED, Depth, Samples
from pixelaudit.data.samples import is_deep, orientation, samples_of

MAX_PIXELS = 150_000_000
_FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "JPEG2000")
_READABLE = (
    *(".png", ".apng", ".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".webp", ".bmp", ".gif"),
    *(".tif", ".tiff", ".ppm", ".pgm", ".pbm", ".pnm", ".pfm", ".avif"),
    *(".jp2", ".j2k", ".j2c", ".jpc", ".jpf", ".jpx"),
    *(".heic", ".heif", ".hif", ".dcm", ".dicom", ".ima"),  # in formats.py
)
# These are images too, so they must be listed as errors and not passed over.
_UNREADABLE = (
    *(".jxl", ".jxr", ".jls", ".exr", ".hdr", ".psd", ".tga", ".pcx"),
    *(".dds", ".qoi", ".pam", ".svg", ".nii", ".nii.gz", ".nrrd"),
    *(".mha", ".mhd", ".fits", ".fit", ".svs", ".ndpi", ".czi", ".nd2", ".lif", ".lsm", ".raw"),
    *(".dng", ".cr2", ".cr3", ".crw", ".nef", ".nrw", ".arw", ".orf", ".raf", ".rw2", ".pef"),
    ".srw",
)
SUFFIXES = _READABLE + _UNREADABLE
_REDUCED_OR_MASK = 0b101  # in a TIFF page's NewSubfileType


def read_image(path: Path | BinaryIO, depth: Depth = UNSTATED, name: str | None = None) -> Pixels:
    with _opened(path) as image:
        samples = _only_frame(image)
    return depth.pixels(samples, name or str(path))


def deep_samples(path: Path | BinaryIO) -> Samples | None:
    """None for an unreadable file, and for an 8-bit one, which is not decoded."""
    try:
        with _opened(path) as image:
            return _only_frame(image) if is_deep(image) else None
    except UnreadableError:
        return None


def upright_size(path: Path | BinaryIO) -> tuple[int, int] | None:
    try:
        with _opened(path) as image:
            # Pillow gives a TIFF's size as it is after turning.
            on_its_side = image.format != "TIFF" and orientation(image) in (5, 6, 7, 8)
            return image.size if on_its_side else (image.height, image.width)
    except UnreadableError:
        return None


@contextmanager
def _opened(path: Path | BinaryIO) -> Iterator[Image.Image]:
    formats = list(_FORMATS)
    if isinstance(path, Path) and path.name.lower().endswith(_UNREADABLE):
        formats.remove("TIFF")  # a camera's raw file would open as one, and give its preview
    try:
        with Image.open(path, formats=formats) as image:
            if image.width * image.height > MAX_PIXELS:
                raise UnreadableError(f"past the limit of {MAX_PIXELS:,} pixels")
            yield image
    except UnreadableError:
        raise
    except Exception as error:  # Pillow's parsers raise every kind on damaged files
        raise UnreadableError(f"not a readable image ({one_line(error)})") from error


def _only_frame(image: Image.Image) -> Samples:
    # A camera's MPO is a photograph followed by previews or depth maps.
    frames = 1 if image.format == "MPO" else getattr(image, "n_frames", 1)
    if frames > 1 and not (image.format == "TIFF" and _others_are_thumbnails(image)):
        raise UnreadableError(f"a stack of {frames} frames: save each in a file of its own")
    return samples_of(image)


def _others_are_thumbnails(tiff: Any) -> bool:
    width, height = tiff.size
    for page in range(1, tiff.n_frames):
        tiff.seek(page)
        is_marked = tiff.tag_v2.get(ExifTags.Base.NewSubfileType, 0) & _REDUCED_OR_MASK
        if not is_marked and (tiff.width * 2 > width + 1 or tiff.height * 2 > height + 1):
            return False
    tiff.seek(0)
    return True
