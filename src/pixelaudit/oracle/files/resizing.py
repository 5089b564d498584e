"""A model's resizing as a stage. It is linear, and works on rows and on columns in turn."""

import math
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, get_args

import numpy as np
from PIL import Image
from scipy import sparse

from pixelaudit.core.arrays import LUMA, Floats, Pixels
from pixelaudit.core.errors import ModelError
from pixelaudit.core.filter import Filter
from pixelaudit.core.framing import Framing, Interpolation
from pixelaudit.core.resize import Crop, crop_of, frame

_IMPULSES_AT_ONCE = 256
# In grey levels. Two libraries that resize in the same way differ by less than one.
_MOST_MISMATCH = 8


class Resizing(Filter):
    """For photos of this one's size. `weights` take its rows, and its columns, to the model's."""

    def __init__(self, framing: Framing, photo: Pixels) -> None:
        self._framing, self._channels = framing.for_files, photo.shape[2]
        height, width, _ = photo.shape
        if framing.resizer is None:
            crop, kernel = crop_of(height, width, framing), framing.interpolation
        else:
            crop, kernel = _observed(self._framing, photo)
        self.weights = _weights(photo, crop, kernel, framing)
        self.scale = math.sqrt(crop.height * crop.width / (height * width))

    def __call__(self, images: Pixels) -> Pixels:
        return np.stack([frame(image, self._framing) for image in images])

    @property
    def backward(self) -> Callable[[Floats], Floats]:
        return partial(self._transposed, *(weights.T for weights in self.weights))

    def backward_to_cells(self, sums: tuple[Any, Any]) -> Callable[[Floats], Floats]:
        """The same, summed over cells, without ever taking the photo's size."""
        rows, columns = (own @ weights.T for own, weights in zip(sums, self.weights, strict=True))
        return partial(self._transposed, rows, columns)

    def _transposed(self, rows: Any, columns: Any, slopes: Floats) -> Floats:
        found = along_both(rows, columns, slopes)
        return found if found.shape[3] == self._channels else found * LUMA


def along_both(rows: Any, columns: Any, images: Pixels | Floats) -> Floats:
    """Multiplies images (N, H, W, C) by a sparse matrix along each side."""

    def along(matrix: Any, values: Any, axis: int) -> Any:
        lines = np.moveaxis(values, axis, 0)
        product = matrix @ lines.reshape(len(lines), -1)
        return np.moveaxis(product.reshape(-1, *lines.shape[1:]), 0, axis)

    # Columns take a transposed copy, so they have their turn while the images are small.
    if rows.shape[0] > rows.shape[1]:
        return np.ascontiguousarray(along(rows, along(columns, images, 2), 1))
    return np.ascontiguousarray(along(columns, along(rows, images, 1), 2))


def _weights(photo: Pixels, crop: Crop, kernel: str, framing: Framing) -> tuple[Any, Any]:
    assert framing.size is not None
    return (
        _line_weights(photo.shape[0], crop.height, crop.top, framing.size[0], kernel),
        _line_weights(photo.shape[1], crop.width, crop.left, framing.size[1], kernel),
    )


@lru_cache(maxsize=256)
def _line_weights(length: int, resized: int, start: int, kept: int, kernel: str) -> Any:
    """(kept, length). They are Pillow's own: what it makes of an impulse at each place."""
    parts = []
    for first in range(0, length, _IMPULSES_AT_ONCE):
        count = min(_IMPULSES_AT_ONCE, length - first)
        impulses = Image.fromarray(np.eye(count, length, first, np.float32))
        responses = impulses.resize((resized, count), Image.Resampling[kernel.upper()])
        parts.append(sparse.csr_array(np.asarray(responses.crop((start, 0, start + kept, count)))))
    return sparse.vstack(parts).T.tocsr()


def _observed(framing: Framing, photo: Pixels) -> tuple[Crop, str]:
    """Learns what a library's resizer does to such a photo, by showing it ramps and noise."""
    height, width, _ = photo.shape
    rows, top = _ramp_response(framing, height, width, 0)
    columns, left = _ramp_response(framing, height, width, 1)
    crop = Crop(rows, columns, top, left)
    # Its grains are as large as the model's pixels, so that a shift or another kernel shows.
    grains = np.random.default_rng(0).integers(64, 192, (rows, columns, 1), np.uint8)
    noise = frame(grains, Framing((height, width), 1, interpolation="nearest"))
    real = frame(noise, framing)[..., :1].astype(np.float32)

    def mismatch(kernel: str) -> float:
        weights = _weights(photo, crop, kernel, framing)
        return float(np.abs(along_both(*weights, noise[None])[0] - real).mean())

    least, kernel = min((mismatch(kernel), kernel) for kernel in get_args(Interpolation))
    if least > _MOST_MISMATCH:
        raise ModelError(
            f"its own preprocessing does more to a {height}x{width} photo than resize and crop it: "
            "state its geometry with --resize and --size"
        )
    return crop, kernel


def _ramp_response(framing: Framing, height: int, width: int, axis: int) -> tuple[int, int]:
    """The length that a side is resized to, and where the crop starts."""
    length = (height, width)[axis]
    ramp = np.expand_dims((np.arange(length) + 0.5) * 255 / length, 1 - axis)
    # The dither keeps the fractions of a level, which the mean of a line gives back.
    dither = np.random.default_rng(0).random((height, width), np.float32)
    seen = frame((ramp.astype(np.float32) + dither).astype(np.uint8)[..., None], framing)
    levels = seen.mean(axis=(1 - axis, 2))
    inner = np.arange(len(levels))[len(levels) // 8 : len(levels) - len(levels) // 8]
    slope = np.polyfit(inner, levels[inner], 1)[0]
    resized = round(255 / max(slope, 255 / (length * len(levels))))
    return resized, round(float(levels[inner].mean() * resized / 255 - inner.mean() - 0.5))
