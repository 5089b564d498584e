"""Lossless pictures of uint8 (H, W, C) arrays."""

import io
import zlib
from pathlib import Path

import numpy as np
from PIL import Image

from pixelaudit.core.arrays import Pixels
from pixelaudit.core.resize import as_pil


def encode_png(pixels: Pixels) -> bytes:
    png = io.BytesIO()
    as_pil(pixels).save(png, "PNG", compress_level=1, compress_type=zlib.Z_RLE)
    return png.getvalue()


def read_png(path: Path) -> Pixels:
    with Image.open(path, formats=["PNG"]) as image:
        return np.atleast_3d(np.array(image))
