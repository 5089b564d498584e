"""The kinds of array that pass between layers, and the simplest things done with them."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Pixels: TypeAlias = NDArray[np.uint8]
Floats: TypeAlias = NDArray[np.floating[Any]]
Ints: TypeAlias = NDArray[np.integer[Any]]
Flags: TypeAlias = NDArray[np.bool_]


def to_bytes(levels: NDArray[Any]) -> Pixels:
    """Grey levels, rounded and clipped."""
    return levels if levels.dtype == np.uint8 else np.rint(levels).clip(0, 255).astype(np.uint8)


def channel_extremes(image: Pixels | Floats) -> tuple[Floats, Floats]:
    # Down the rows first: NumPy is slow along an axis of three.
    return image.min(axis=0).min(axis=0).astype(float), image.max(axis=0).max(axis=0).astype(float)


def amplified(clean: NDArray[Any], changed: NDArray[Any]) -> Pixels:
    """The change about mid-grey, with its largest value at black or white."""
    change = np.subtract(changed, clean, dtype=np.float32)
    return to_bytes(127.5 + change * (127.5 / max(np.abs(change).max(), 1e-9)))
