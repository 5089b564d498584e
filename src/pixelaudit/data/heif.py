"""A HEIF photograph's primary image. libheif turns it upright, and brings it to 8 bits."""

from pathlib import Path
from typing import Any

from pixelaudit.core.errors import UnreadableError, require_extra
from pixelaudit.data.depth import Samples
from pixelaudit.data.files import MAX_PIXELS
from pixelaudit.data.samples import samples_of


def heif_samples(path: Path) -> Samples:
    return samples_of(_opened(path).to_pillow())


def heif_size(path: Path) -> tuple[int, int]:
    width, height = _opened(path).size
    return height, width


def _opened(path: Path) -> Any:
    require_extra("heif", "pillow_heif")
    import pillow_heif

    image = pillow_heif.open_heif(path, convert_hdr_to_8bit=True)
    if image.size[0] * image.size[1] > MAX_PIXELS:
        raise UnreadableError(f"past the limit of {MAX_PIXELS:,} pixels")
    return image
