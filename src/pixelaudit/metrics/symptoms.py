"""The signs of a misconfigured attack that one pair of images shows."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pixelaudit.core.arrays import Floats, Ints, to_bytes
from pixelaudit.metrics.likeness import RECOGNISABLE, correlation, ruin
from pixelaudit.metrics.pixels import Change

# A sound attack moves about half of the values of any brightness up, and half down.
_ONE_WAY = 0.97
_LEAST_VALUES = 48
_SURVIVES = 1 / 3


class Stretch(NamedTuple):
    level: float  # where it ends
    share: float  # of all values


@dataclass(frozen=True)
class Symptoms:
    """Sizes are in grey levels."""

    name: str
    values: int
    dust: float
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
    is_wrapped: bool  # values went past black or white, and came back at the other end
    rising: Stretch  # the darkest values, which all went up
    falling: Stretch
    survives_rounding: float  # the share of the change that is left in 8 bits

    @property
    def one_way_share(self) -> float:
        return self.rising.share + self.falling.share

    @property
    def is_lost(self) -> bool:
        return self.survives_rounding < _SURVIVES


def symptoms_of(name: str, change: Change, has_nan: bool) -> Symptoms:
    lowest, highest = float(change.perturbed.min()), float(change.perturbed.max())
    if is_swapped := _is_swapped(change):
        # Undone, so that it hides no other fault and looks like none. So is a wrap.
        change = Change(change.clean, change.perturbed[..., ::-1], change.dust)
    if is_wrapped := _is_wrapped(change):
        change = Change(change.clean, change.clean + _unwrapped(change), change.dust)
    clean, perturbed = change.clean, change.perturbed
    is_whole = perturbed.dtype == np.uint8 or bool(
        np.abs(perturbed - perturbed.round()).max() < change.dust + 0.01
    )
    survives = 1.0
    if change.pixels and not is_whole:
        rounded = np.rint(perturbed) - np.rint(clean, dtype=np.float32)
        survives = float((rounded * change.delta).sum(dtype=float)) / change.l2**2
    rising, falling = _one_way(change.directions, 2), _one_way(change.directions[:, ::-1], 0)
    is_loud = change.l2 > 2 * math.sqrt(change.delta.size)
    state: str | None = ruin(clean, perturbed) if is_loud else None
    is_dense = change.values_moved > change.delta.size / 4
    if not state and _is_another_picture(change):
        state, rising, falling = "unrelated", Stretch(0, 0), Stretch(0, 0)
    return Symptoms(
        name=name,
        values=change.delta.size,
        dust=change.dust,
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
        is_wrapped=is_wrapped,
        rising=rising,
        falling=Stretch(255 - falling.level, falling.share),
        survives_rounding=survives,
    )


def _is_another_picture(change: Change) -> bool:
    if change.l2 < 32 * math.sqrt(change.delta.size):
        return False
    # Clipping also wipes out a picture, but piles its values up on one level.
    before, after = (
        np.bincount(to_bytes(image[..., 0]).ravel()).max() / image[..., 0].size
        for image in (change.clean, change.perturbed)
    )
    return after < before + 0.2 and correlation(change.clean, change.perturbed) < RECOGNISABLE


def _unwrapped(change: Change) -> Floats:
    small: Floats = (change.delta + 128) % 256 - 128
    return small


def _is_wrapped(change: Change) -> bool:
    is_dense = change.values_moved > change.delta.size / 2
    return is_dense and change.linf > 220 and bool(np.abs(_unwrapped(change)).max() < 33)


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


def _one_way(directions: Ints, way: int) -> Stretch:
    """From the first level up to where the values stop going one way."""
    agreeing, totals = directions[..., way].cumsum(axis=1), directions.sum(axis=2).cumsum(axis=1)
    # The stretch that gains most, if a value that goes elsewhere costs as much as is allowed.
    gains = agreeing - _ONE_WAY * totals
    ends = gains.argmax(axis=1)
    count = sum(
        agreeing[channel, end] for channel, end in enumerate(ends) if gains[channel, end] > 0
    )
    share = count / directions.sum() if count >= _LEAST_VALUES else 0
    return Stretch(float(np.median(ends)), float(share))
