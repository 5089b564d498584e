"""How far a pixel's colour lies outside the range of its eight neighbours, in grey levels."""

import numpy as np

from pixelaudit.core.arrays import Floats, Pixels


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
