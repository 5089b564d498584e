"""How far a pixel's colour lies outside the range of its eight neighbours, in grey levels."""

import numpy as np

from pixelaudit.core.arrays import Floats, Ints, Pixels
from pixelaudit.core.edits import Candidates


def within_neighbours(images: Pixels | Floats) -> tuple[Pixels | Floats, Pixels | Floats]:
    """Each channel's lowest and highest value around each pixel of images (..., H, W, C)."""
    margins = [(0, 0)] * (images.ndim - 3) + [(1, 1), (1, 1), (0, 0)]
    padded = np.pad(images, margins, mode="reflect")

    def extreme(pick: np.ufunc) -> Pixels | Floats:
        sides = pick(padded[..., :-2, :], padded[..., 2:, :])
        rows = pick(sides, padded[..., 1:-1, :])
        ring: Pixels = pick(pick(rows[..., :-2, :, :], rows[..., 2:, :, :]), sides[..., 1:-1, :, :])
        return ring

    return extreme(np.minimum), extreme(np.maximum)


def isolation(images: Pixels | Floats) -> tuple[Floats, Pixels | Floats]:
    """Each pixel's isolation (..., H, W), and the nearest colour that has none."""
    low, high = within_neighbours(images)
    nearest = np.minimum(np.maximum(images, low), high)
    excess = np.subtract(images, nearest, dtype=np.float32)
    return np.sqrt(np.einsum("...c,...c->...", excess, excess)), nearest


class Disguise:
    """Dims a search's colours until they are no more isolated than `limit` in the clean image."""

    def __init__(self, clean: Pixels, limit: float) -> None:
        self._low, self._high = (a.reshape(-1, clean.shape[2]) for a in within_neighbours(clean))
        self._limit = limit

    def __call__(self, candidates: Candidates) -> Candidates:
        base = dict(candidates.base)
        if base:
            dimmed = self._dimmed(np.array(list(base)), np.array(list(base.values()), np.uint8))
            base = dict(zip(base, map(tuple, dimmed.tolist()), strict=True))
        positions = candidates.positions
        return Candidates(positions, self._dimmed(positions, candidates.colours), base)

    def _dimmed(self, positions: Ints, colours: Pixels) -> Pixels:
        nearest = colours.clip(self._low[positions], self._high[positions])
        excess = colours.astype(float) - nearest
        length = np.linalg.norm(excess, axis=-1, keepdims=True)
        kept = np.trunc(excess * np.minimum(self._limit / np.maximum(length, 1), 1))
        return np.array(nearest + kept, np.uint8)
