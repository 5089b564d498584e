"""The signs of a misconfigured attack that one pair of images shows."""

import math
from dataclasses import dataclass

import numpy as np

from pixelaudit.analysis.likeness import correlation, ruin
from pixelaudit.analysis.pixels import Change
from pixelaudit.core.arrays import Ints, to_bytes

# A sound attack moves about half of the values of any brightness up, and half down.
_ONE_WAY = 0.97
_LEAST_SHARE, _LEAST_VALUES = 0.05, 48
_EDGE = 2  # grey levels from black or white, where there is only one way to go
_SURVIVES = 1 / 3


@dataclass(frozen=True)
class Symptoms:
    """Sizes are in grey levels."""

    name: str
    values: int
    pixels: int
    linf: float
    l2: float
    is_dense: bool
    is_whole: bool  # the perturbed image is in whole levels
    lowest: float
    highest: float
    has_nan: bool
    is_swapped: bool
    ruin: str | None
    rising_below: float | None  # every value darker than this went up
    falling_above: float | None
    survives_rounding: float  # the share of the change that is left in 8 bits

    @property
    def is_one_way(self) -> bool:
        return self.rising_below is not None or self.falling_above is not None

    @property
    def is_lost(self) -> bool:
        return self.survives_rounding < _SURVIVES


def symptoms_of(name: str, change: Change, has_nan: bool) -> Symptoms:
    lowest, highest = float(change.perturbed.min()), float(change.perturbed.max())
    if is_swapped := _is_swapped(change):
        # Undone, so that it hides no other fault and looks like none.
        change = Change(change.clean, change.perturbed[..., ::-1])
    clean, perturbed = change.clean, change.perturbed
    is_whole = perturbed.dtype == np.uint8 or bool(
        np.abs(perturbed - perturbed.round()).max() < 0.01
    )
    survives = 1.0
    if change.pixels and not is_whole:
        rounded = np.rint(perturbed) - np.rint(clean, dtype=np.float32)
        survives = float((rounded * change.delta).sum(dtype=float)) / change.l2**2
    rising, falling = _one_way(change.directions, 2), _one_way(change.directions[:, ::-1], 0)
    is_loud = change.l2 > 2 * math.sqrt(change.delta.size)
    state: str | None = ruin(clean, perturbed) if is_loud else None
    is_dense = change.values_moved > change.delta.size / 4
    if not state and is_dense and _is_another_picture(change):
        state, rising, falling = "unrelated", None, None
    return Symptoms(
        name=name,
        values=change.delta.size,
        pixels=change.pixels,
        linf=change.linf,
        l2=change.l2,
        is_dense=is_dense,
        is_whole=is_whole,
        lowest=lowest,
        highest=highest,
        has_nan=has_nan,
        is_swapped=is_swapped,
        ruin=state,
        rising_below=rising,
        falling_above=None if falling is None else 255 - falling,
        survives_rounding=survives,
    )


def _is_another_picture(change: Change) -> bool:
    if change.l2 < 32 * math.sqrt(change.delta.size):
        return False
    # Clipping also wipes out a picture, but piles its values up on one level.
    first_channel = to_bytes(change.perturbed[..., 0]).ravel()
    is_piled_up = np.bincount(first_channel).max() > len(first_channel) / 4
    return not is_piled_up and correlation(change.clean, change.perturbed) < 0.5


def _is_swapped(change: Change) -> bool:
    """Whether red less blue has the same pattern as before, with its sign turned."""
    if change.clean.shape[2] != 3 or not change.pixels:
        return False
    before, after = (
        np.subtract(image[..., 0], image[..., 2], dtype=np.float32)
        for image in (change.clean, change.perturbed)
    )
    colour = float(np.square(before).sum(dtype=float))
    if colour < before.size:  # less than a level of it
        return False
    slope = float((before * after).sum(dtype=float)) / colour
    error = math.sqrt(float(np.square(after - slope * before).mean(dtype=float)) / colour)
    return abs(slope + 1) < 0.4 and error < 0.1


def _one_way(directions: Ints, way: int) -> float | None:
    """The level up to which nearly all values go one way, if they are many."""
    inner = directions[:, _EDGE:-_EDGE]
    agreeing, totals = inner[..., way].cumsum(axis=1), inner.sum(axis=2).cumsum(axis=1)
    # The stretch that gains most, if a value that goes elsewhere costs as much as is allowed.
    ends = (agreeing - _ONE_WAY * totals).argmax(axis=1)
    gains = [(agreeing[c, end], totals[c, end]) for c, end in enumerate(ends)]
    count = sum(agree for agree, total in gains if agree >= _ONE_WAY * total)
    if count < max(_LEAST_VALUES, _LEAST_SHARE * directions.sum()):
        return None
    return float(np.median(ends)) + _EDGE
