"""How like its clean image a changed one is, and whether it is still a picture of anything."""

from typing import Literal

import numpy as np
from skimage.metrics import structural_similarity

from pixelaudit.core.arrays import Floats, Pixels

Ruin = Literal["blank", "noise"]

# All in grey levels. A sound L-inf attack at 16/255 stays well clear of each.
_FLAT = 2
_LOUD = 32
RECOGNISABLE = 0.5  # as a correlation with the clean image
_SMOOTH = 0.7  # neighbours in a photograph correlate above 0.8


def ssim(clean: Pixels | Floats, changed: Pixels | Floats) -> float | None:
    """None for an image under 3 pixels a side."""
    window = min(7, (min(clean.shape[:2]) - 1) | 1)
    if window < 3:
        return None
    planes = (np.ascontiguousarray(np.moveaxis(a, -1, 0), np.float32) for a in (clean, changed))
    return float(structural_similarity(*planes, win_size=window, data_range=255, channel_axis=0))


def ruin(clean: Pixels | Floats, changed: Pixels | Floats) -> Ruin | None:
    """Blank: the contrast is gone. Noise: a rough change to many pixels drowns the image."""
    before, after = _centred(clean), _centred(changed)
    contrast, left = _rms(before), _rms(after)
    if contrast > _FLAT and left < max(min(_FLAT, contrast / 4), contrast / 10):
        return "blank"
    is_loud = _rms(after - before) > max(_LOUD, contrast) and np.mean(clean != changed) > 0.25
    is_drowned = is_loud and correlation(clean, changed) < RECOGNISABLE
    return "noise" if is_drowned and _smoothness(after) < _SMOOTH else None


def correlation(clean: Pixels | Floats, changed: Pixels | Floats) -> float:
    before, after = _centred(clean), _centred(changed)
    return float((before * after).mean()) / max(_rms(before) * _rms(after), 1e-9)


def _centred(image: Pixels | Floats) -> Floats:
    planes = np.ascontiguousarray(np.moveaxis(image, -1, 0), np.float32)
    centred: Floats = planes - planes.mean((1, 2), keepdims=True)
    return centred


def _rms(values: Floats) -> float:
    return float(np.sqrt(np.square(values).mean())) if values.size else 0.0


def _smoothness(planes: Floats) -> float:
    """The correlation of neighbouring pixels."""
    roughness = sum(_rms(np.diff(planes, axis=axis)) ** 2 for axis in (1, 2)) / 2
    return 1 - roughness / max(2 * _rms(planes) ** 2, 1e-9)
