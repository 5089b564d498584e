"""Defences: filters in front of a classifier, from 8-bit images to 8-bit images."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, ClassVar

import numpy as np
from pydantic import Field
from scipy import ndimage

from pixelaudit.core.arrays import LUMA, Floats, Pixels, to_bytes
from pixelaudit.core.errors import InputError
from pixelaudit.core.filter import Filter
from pixelaudit.core.settings import Settings
from pixelaudit.core.upload import USUAL_QUALITY, Upload, decode
from pixelaudit.defences.isolation import isolation

_COLOUR_BLUR = 1.5  # pixels


class Defence(Settings):
    """Call it on uint8 images (N, H, W, C)."""

    def __call__(self, images: Pixels) -> Pixels:
        images = np.asarray(images)
        if images.dtype != np.uint8 or images.ndim != 4 or images.shape[3] not in (1, 3):
            raise InputError(
                f"{self.name} takes uint8 images (N, H, W, C), not {images.dtype} {images.shape}"
            )
        return self._filter(images)

    def _filter(self, images: Pixels) -> Pixels:
        raise NotImplementedError

    def _spelt_out(self) -> dict[str, Any]:
        return self.model_dump()

    @property
    def reach(self) -> int | None:
        return None

    @property
    def block(self) -> int:
        return 1

    @property
    def backward(self) -> Callable[[Floats], Floats] | None:
        return None

    @property
    def hides_below(self) -> float | None:
        return None


class BitDepth(Defence):
    name: ClassVar[str] = "bit-depth"

    bits: int = Field(default=5, ge=1, le=7)

    @property
    def reach(self) -> int:
        return 0

    def _filter(self, images: Pixels) -> Pixels:
        step = 255 / (2**self.bits - 1)
        table: Pixels = np.rint(np.rint(np.arange(256) / step) * step).astype(np.uint8)
        return table[images]


class Median(Defence):
    name: ClassVar[str] = "median"

    size: int = Field(default=3, ge=2, le=15)

    @property
    def reach(self) -> int:
        return self.size // 2

    def _filter(self, images: Pixels) -> Pixels:
        filtered: Pixels = ndimage.median_filter(images, self.size, axes=(1, 2))
        return filtered

    @property
    def backward(self) -> Callable[[Floats], Floats]:
        # A median is close to a blur, whose gradient fools it far more often than a straight one.
        return Gaussian(sigma=self.size / 5).backward


class Gaussian(Defence):
    name: ClassVar[str] = "gaussian"

    sigma: float = Field(default=0.6, gt=0, le=16)

    @property
    def reach(self) -> int:
        return int(4 * self.sigma + 0.5)  # where SciPy cuts the kernel off

    def _filter(self, images: Pixels) -> Pixels:
        return to_bytes(self._blur(images))

    @property
    def backward(self) -> Callable[[Floats], Floats]:
        return self._blur  # a symmetric filter is its own transpose

    def _blur(self, images: Pixels | Floats) -> Floats:
        blurred: Floats = ndimage.gaussian_filter(images, self.sigma, output="f", axes=(1, 2))
        return blurred


class Jpeg(Defence):
    name: ClassVar[str] = "jpeg"

    quality: int = Field(default=USUAL_QUALITY, ge=1, le=100)

    @property
    def reach(self) -> int:
        return self.block  # the rest of its block, and one more when colours are enlarged again

    @property
    def block(self) -> int:
        return 16

    def _filter(self, images: Pixels) -> Pixels:
        return np.stack([decode(Upload("jpeg", self.quality).encode(image)) for image in images])

    @property
    def backward(self) -> Callable[[Floats], Floats]:
        return self.without_fine_colour

    def without_fine_colour(self, slopes: Floats, scale: float = 1) -> Floats:
        """JPEG halves the resolution of colour, so a step spent on its detail would be lost.

        `slopes` are for the image once it is resized by `scale`.
        """
        if slopes.shape[3] == 1:
            return slopes
        by_brightness = (slopes @ np.ones((3, 1), slopes.dtype)) * LUMA
        kept: Floats = ndimage.gaussian_filter(
            slopes - by_brightness, _COLOUR_BLUR * scale, truncate=2, axes=(1, 2)
        )
        return kept + by_brightness


class Repair(Defence):
    """Pulls each pixel that is more isolated than `above` back into its neighbours' range."""

    name: ClassVar[str] = "repair"

    above: int = Field(default=10, ge=0, le=441)

    @property
    def reach(self) -> int:
        return 1

    def _filter(self, images: Pixels) -> Pixels:
        levels, nearest = isolation(images)
        return np.where((levels > self.above)[..., None], nearest, images).astype(np.uint8)

    @property
    def hides_below(self) -> float:
        return self.above


@dataclass(frozen=True)
class Chain:
    """Several filters, the first applied first."""

    filters: Sequence[Filter]

    def __call__(self, images: Pixels) -> Pixels:
        return reduce(lambda batch, step: step(batch), self.filters, images)

    def __str__(self) -> str:
        return " + ".join(map(str, self.filters))

    @property
    def reach(self) -> int | None:
        known = [step.reach for step in self.filters if step.reach is not None]
        return sum(known) if len(known) == len(self.filters) else None

    @property
    def block(self) -> int:
        return math.lcm(*(step.block for step in self.filters))

    @property
    def backward(self) -> Callable[[Floats], Floats] | None:
        steps = [step.backward for step in reversed(self.filters) if step.backward]
        return (lambda slopes: reduce(lambda g, step: step(g), steps, slopes)) if steps else None

    @property
    def hides_below(self) -> float | None:
        return min((f.hides_below for f in self.filters if f.hides_below is not None), default=None)
