"""The number ranges that models see their images in."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pixelaudit.core.arrays import Floats
from pixelaudit.core.errors import InputError


@dataclass(frozen=True)
class Space:
    """A value here is (grey level - `zero`) / `unit`. Both are given in RGB order."""

    name: str
    zero: tuple[float, ...]
    unit: tuple[float, ...]
    bgr: bool = False

    def to_levels(self, values: NDArray[Any]) -> Floats:
        """Of an image (..., C) in this space and its channel order, as RGB grey levels."""
        zero, unit = self.constants(values.shape[-1])
        levels: Floats = (values[..., ::-1] if self.bgr else values).astype(
            np.float32
        ) * unit + zero
        return levels

    def from_levels(self, levels: NDArray[Any]) -> Floats:
        """The channels stay in RGB order."""
        zero, unit = self.constants(levels.shape[-1], np.float64)
        values: Floats = (levels - zero) / unit
        return values

    def zeros(self, levels: NDArray[Any]) -> int:
        """How many values of an image (H, W, C) are zero here, to the nearest grey level."""
        zero, _ = self.constants(levels.shape[2])
        rows = levels.reshape(len(levels), -1)
        return int(np.count_nonzero(np.abs(rows - np.tile(zero, levels.shape[1])) <= 0.5))

    def limits(self, channels: int) -> Floats:
        """Black and white, as (2, C)."""
        return self.from_levels(np.repeat([[0], [255]], channels, axis=1))

    def largest_linf(self, channels: int) -> float:
        return float(np.ptp(self.limits(channels), axis=0).max())

    def largest_linf_if_clipped(self, channels: int) -> float:
        """The same for an attack that wrongly keeps its result within 0..1 of this space."""
        black, white = self.limits(channels)
        return float(max(white.max(), 1 - black.min()))

    def constants(self, channels: int, dtype: type = np.float32) -> tuple[Floats, Floats]:
        if len(self.zero) not in (1, channels):
            raise InputError(f"the {self.name} space is for colour images, and these are grey")
        return np.full(channels, self.zero, dtype), np.full(channels, self.unit, dtype)


PIXEL = Space("pixel", (0,), (1,))
UNIT = Space("unit", (0,), (255,))
SPACES = {
    space.name: space
    for space in (
        PIXEL,
        UNIT,
        Space("caffe", (123.68, 116.779, 103.939), (1,), bgr=True),
        Space("tf", (127.5,), (127.5,)),
        Space("imagenet", (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)),
    )
}
_OTHER_NAMES = {
    "0..255": "pixel",
    "pixels": "pixel",
    "0..1": "unit",
    "-1..1": "tf",
    "torch": "imagenet",
}


def space_named(name: str | Space) -> Space:
    if isinstance(name, Space):
        return name
    plain = str(name).strip().lower()
    if (space := SPACES.get(_OTHER_NAMES.get(plain, plain))) is None:
        raise InputError(f"space must be one of {', '.join(SPACES)}, not {name!r}")
    return space


def normalised_space(mean: Any, std: Any) -> Space:
    """Pixels in 0..1, less `mean`, over `std`."""
    try:
        zero, unit = np.broadcast_arrays(
            *(255 * np.ravel(np.asarray(v, float)) for v in (mean, std))
        )
    except (TypeError, ValueError):
        zero = unit = np.empty(0)
    if len(zero) not in (1, 3) or not ((unit > 0) & (zero <= 255) & np.isfinite(unit + zero)).all():
        raise InputError(f"mean and std are one number or three on the 0..1 scale: {mean}, {std}")
    return Space("normalised", tuple(zero.tolist()), tuple(unit.tolist()))
