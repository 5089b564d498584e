"""The signs of a misconfigured attack that one pair of images shows."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pixelaudit.core.arrays import Floats, Ints, to_bytes
from pixelaudit.core.likeness import RECOGNISABLE, correlation, ruin
from pixelaudit.studies.inspect.statistics import Perturbation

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


def symptoms_of(name: str, perturbation: Perturbation, has_nan: bool) -> Symptoms:
    lowest, highest = float(perturbation.perturbed.min()), float(perturbation.perturbed.max())
    if is_swapped := _is_swapped(perturbation):
        # Undone, so that it hides no other fault and looks like none. So is a wrap.
        perturbation = Perturbation(
            perturbation.clean, perturbation.perturbed[..., ::-1], perturbation.dust
        )
    if is_wrapped := _is_wrapped(perturbation):
        perturbation = Perturbation(
            perturbation.clean, perturbation.clean + _unwrapped(perturbation), perturbation.dust
        )
    clean, perturbed = perturbation.clean, perturbation.perturbed
    is_whole = perturbed.dtype == np.uint8 or bool(
        np.abs(perturbed - perturbed.round()).max() < perturbation.dust + 0.01
    )
    survives = 1.0
    if perturbation.pixels and not is_whole:
        rounded = np.rint(perturbed) - np.rint(clean, dtype=np.float32)
        survives = float((rounded * perturbation.delta).sum(dtype=float)) / perturbation.l2**2
    rising, falling = (
        _one_way(perturbation.directions, 2),
        _one_way(perturbation.directions[:, ::-1], 0),
    )
    is_loud = perturbation.l2 > 2 * math.sqrt(perturbation.delta.size)
    state: str | None = ruin(clean, perturbed) if is_loud else None
    is_dense = perturbation.values_moved > perturbation.delta.size / 4
    if not state and _is_another_picture(perturbation):
        state, rising, falling = "unrelated", Stretch(0, 0), Stretch(0, 0)
    return Symptoms(
        name=name,
        values=perturbation.delta.size,
        dust=perturbation.dust,
        pixels=perturbation.pixels,
        linf=perturbation.linf,
        l2=perturbation.l2,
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


def _is_another_picture(perturbation: Perturbation) -> bool:
    if perturbation.l2 < 32 * math.sqrt(perturbation.delta.size):
        return False
    # Clipping also wipes out a picture, but piles its values up on one level.
    before, after = (
        np.bincount(to_bytes(image[..., 0]).ravel()).max() / image[..., 0].size
        for image in (perturbation.clean, perturbation.perturbed)
    )
    return (
        after < before + 0.2
        and correlation(perturbation.clean, perturbation.perturbed) < RECOGNISABLE
    )


def _unwrapped(perturbation: Perturbation) -> Floats:
    small: Floats = (perturbation.delta + 128) % 256 - 128
    return small


def _is_wrapped(perturbation: Perturbation) -> bool:
    is_dense = perturbation.values_moved > perturbation.delta.size / 2
    return (
        is_dense and perturbation.linf > 220 and bool(np.abs(_unwrapped(perturbation)).max() < 33)
    )


def _is_swapped(perturbation: Perturbation) -> bool:
    """Whether red less blue has the same pattern as before, with its sign turned."""
    if perturbation.clean.shape[2] != 3 or not perturbation.pixels:
        return False
    before, after = (
        np.subtract(image[..., 0], image[..., 2], dtype=np.float32)
        for image in (perturbation.clean, perturbation.perturbed)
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
