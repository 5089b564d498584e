"""The signs of a misconfigured attack that one pair of images shows."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pixelaudit.core.arrays import Floats, Ints, to_bytes
from pixelaudit.core.likeness import RECOGNISABLE, correlation, ruin
from pixelaudit.studies.inspect.statistics import ImagePair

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


def symptoms_of(name: str, pair: ImagePair, has_nan: bool) -> Symptoms:
    lowest, highest = float(pair.perturbed.min()), float(pair.perturbed.max())
    if is_swapped := _is_swapped(pair):
        # Undone, so that it hides no other fault and looks like none. So is a wrap.
        pair = ImagePair(pair.clean, pair.perturbed[..., ::-1], pair.dust)
    if is_wrapped := _is_wrapped(pair):
        pair = ImagePair(pair.clean, pair.clean + _unwrapped(pair), pair.dust)
    clean, perturbed = pair.clean, pair.perturbed
    is_whole = perturbed.dtype == np.uint8 or bool(
        np.abs(perturbed - perturbed.round()).max() < pair.dust + 0.01
    )
    survives = 1.0
    if pair.pixels and not is_whole:
        rounded = np.rint(perturbed) - np.rint(clean, dtype=np.float32)
        survives = float((rounded * pair.delta).sum(dtype=float)) / pair.l2**2
    rising, falling = (_one_way(pair.directions, 2), _one_way(pair.directions[:, ::-1], 0))
    is_loud = pair.l2 > 2 * math.sqrt(pair.delta.size)
    state: str | None = ruin(clean, perturbed) if is_loud else None
    is_dense = pair.values_moved > pair.delta.size / 4
    if not state and _is_another_picture(pair):
        state, rising, falling = "unrelated", Stretch(0, 0), Stretch(0, 0)
    return Symptoms(
        name=name,
        values=pair.delta.size,
        dust=pair.dust,
        pixels=pair.pixels,
        linf=pair.linf,
        l2=pair.l2,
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


def _is_another_picture(pair: ImagePair) -> bool:
    if pair.l2 < 32 * math.sqrt(pair.delta.size):
        return False
    # Clipping also wipes out a picture, but piles its values up on one level.
    before, after = (
        np.bincount(to_bytes(image[..., 0]).ravel()).max() / image[..., 0].size
        for image in (pair.clean, pair.perturbed)
    )
    return after < before + 0.2 and correlation(pair.clean, pair.perturbed) < RECOGNISABLE


def _unwrapped(pair: ImagePair) -> Floats:
    small: Floats = (pair.delta + 128) % 256 - 128
    return small


def _is_wrapped(pair: ImagePair) -> bool:
    is_dense = pair.values_moved > pair.delta.size / 2
    return is_dense and pair.linf > 220 and bool(np.abs(_unwrapped(pair)).max() < 33)


def _is_swapped(pair: ImagePair) -> bool:
    """Whether red less blue has the same pattern as before, with its sign turned."""
    if pair.clean.shape[2] != 3 or not pair.pixels:
        return False
    before, after = (
        np.subtract(image[..., 0], image[..., 2], dtype=np.float32)
        for image in (pair.clean, pair.perturbed)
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
