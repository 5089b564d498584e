"""The kinds of file that an attacker uploads."""

import io
from dataclasses import dataclass
from typing import Literal

import numpy as np
from PIL import Image

from pixelaudit.core.arrays import Pixels
from pixelaudit.core.png import encode_png
from pixelaudit.core.resize import as_pil

FileFormat = Literal["png", "jpeg"]
USUAL_QUALITY = 75


@dataclass(frozen=True)
class Upload:
    """A file of it is upright and has no metadata, so that every decoder shows the same pixels."""

    format: FileFormat
    quality: int | None = None  # of a JPEG

    def __str__(self) -> str:
        return "PNG" if self.is_lossless else f"JPEG {self.quality}"

    @property
    def is_lossless(self) -> bool:
        return self.format == "png"

    @property
    def longest_side(self) -> int:
        return 2**31 - 1 if self.is_lossless else 65_500

    @property
    def suffix(self) -> str:
        return ".png" if self.is_lossless else ".jpg"

    def encode(self, pixels: Pixels) -> bytes:
        if self.is_lossless:
            return encode_png(pixels)
        file = io.BytesIO()
        as_pil(pixels).save(file, "JPEG", quality=self.quality)
        return file.getvalue()


def decode(file: bytes) -> Pixels:
    with Image.open(io.BytesIO(file), formats=["PNG", "JPEG"]) as image:
        return np.atleast_3d(np.array(image))
