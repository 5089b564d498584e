"""From grey levels to the numbers that a network takes."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from pixelaudit.core.errors import InputError
from pixelaudit.core.spaces import PIXEL, space_named


class Preprocessing(NamedTuple):
    """Pixels on the scale 0..`scale`, in BGR order if `bgr`, less `mean`, over `std`."""

    mean: list[float]
    std: list[float]
    scale: float
    bgr: bool

    @classmethod
    def checked(cls, given: Mapping[str, Any], channels: int | None) -> "Preprocessing":
        scale = float(given.get("scale", 1))
        mean = _per_channel("mean", given.get("mean", 0), channels)
        std = _per_channel("std", given.get("std", 1), channels)
        if min(std) <= 0 or not 0 < scale < np.inf:
            raise InputError("std and scale must be above zero")
        if "scale" not in given and max(mean) > 1:
            raise InputError(f"mean {mean} is not on the 0..1 scale; for 0..255, add --scale 255")
        return cls(mean, std, scale, bool(given.get("bgr")))

    @property
    def needs_colour(self) -> bool:
        return max(len(self.mean), len(self.std)) == 3


GREY_LEVELS = Preprocessing([0], [1], 255, False)  # pixels as they are


def preset(name: str) -> dict[str, Any]:
    """Keras's `caffe`, `tf` and `torch`; also `unit` (0..1) and `pixel` (0..255)."""
    space = space_named(name)
    mean = space.zero[::-1] if space.bgr else space.zero
    own = {} if space is PIXEL else {"mean": mean, "std": space.unit}
    return {"mean": 0, "std": 1, "scale": 255, "bgr": space.bgr} | own


def _per_channel(name: str, given: Any, channels: int | None) -> list[float]:
    try:
        values = np.asarray(given, dtype=float).ravel()
    except (TypeError, ValueError):
        values = np.empty(0)
    if len(values) not in (1, channels or 3) or not np.isfinite(values).all():
        wanted = "one number" if channels == 1 else "one number or three"
        raise InputError(f"{name} must be {wanted}, not {given!r}")
    return [float(value) for value in values]
