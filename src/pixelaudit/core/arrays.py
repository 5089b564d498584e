"""The kinds of array that pass between layers, and the simplest things done with them."""

from itertools import product
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Pixels: TypeAlias = NDArray[np.uint8]
Floats: TypeAlias = NDArray[np.floating[Any]]
Ints: TypeAlias = NDArray[np.integer[Any]]
Flags: TypeAlias = NDArray[np.bool_]
Colour: TypeAlias = tuple[int, ...]

LUMA = np.array([0.299, 0.587, 0.114], np.float32)  # brightness, as JPEG and Pillow weigh it


def corner_colours(channels: int) -> Pixels:
    """The corners of the colour cube: black and white for grey images, eight for RGB."""
    return np.array(list(product((0, 255), repeat=channels)), np.uint8)


def images_within(pixels: int, shape: tuple[int, ...], least: int = 4, most: int = 256) -> int:
    """How many images of this shape hold about `pixels` pixels."""
    return min(max(pixels // (shape[0] * shape[1]), least), most)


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
