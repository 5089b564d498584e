"""How large a change is, and how large it may be. Distances are on the 0..1 scale."""

import math
from typing import Literal, NamedTuple

import numpy as np

from pixelaudit.core.arrays import Pixels

Norm = Literal["pixels", "linf", "l2"]
NORM_NAMES = {"linf": "L-inf", "l2": "L2"}
# 8/255 in float32, times 255, is not quite 8.
_DUST = 1e-5


class Size(NamedTuple):
    pixels: int  # positions that differ
    linf: float
    l2: float

    @classmethod
    def between(cls, clean: Pixels, changed: Pixels) -> "Size":
        gaps = np.maximum(clean, changed) - np.minimum(clean, changed)
        squares = np.square(gaps, dtype=np.uint16).sum(dtype=np.int64)
        pixels = np.count_nonzero(np.bitwise_or.reduce(np.moveaxis(gaps, -1, 0).copy()))
        return cls(int(pixels), int(gaps.max()) / 255, math.sqrt(squares) / 255)


class Budget(NamedTuple):
    norm: Norm
    limit: float | None  # None to look for the smallest change

    def admits(self, size: Size) -> bool:
        return self.limit is None or getattr(size, self.norm) <= self.limit

    def __str__(self) -> str:
        if self.norm == "pixels":
            return f"{self.limit:,.10g} pixel{'' if self.limit == 1 else 's'}"
        limit = self.limit or 0
        amount = f"{limit * 255:.4g}/255" if self.norm == "linf" else f"{limit:.4g}"
        return f"{NORM_NAMES[self.norm]} {amount}"

    @classmethod
    def for_eps(cls, norm: Norm, eps: float) -> "Budget":
        """L-inf moves in whole grey levels, so its limit is the last one within `eps`."""
        levels = round(eps * 255) if is_whole_levels(eps) else eps * 255
        return cls(norm, (math.floor(levels) if norm == "linf" else levels) / 255)


def is_whole_levels(eps: float) -> bool:
    return abs(eps * 255 - round(eps * 255)) <= _DUST


def eps_text(eps: float) -> str:
    """8/255 where that is exact, and a decimal otherwise."""
    levels = round(eps * 255)
    return f"{levels}/255" if is_whole_levels(eps) and levels % 255 else f"{eps:.10g}"
