"""What the tables need to know about one changed image."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pixelaudit.core.arrays import Floats, Pixels, channel_extremes
from pixelaudit.core.likeness import ruin
from pixelaudit.core.spaces import Space
from pixelaudit.defences.detectors import MidpointShift, RangeGap, ZeroCount


@dataclass(frozen=True)
class Case:
    """Sizes are in the attacked network's Keras units, and detectors' scores in their own."""

    label: int
    answers: dict[str, int]  # of each network that was asked
    is_confident: bool  # as much as the attack wanted
    linf: float
    extremes: list[list[float]]  # the minimum of each channel in RGB order, and the maximum
    zeros: int
    is_natural: bool
    fading: float  # of the values outside 0..1 that moved, the share that went towards it
    range_gap: float
    midpoint_shift: float
    zero_share: float

    @classmethod
    def of(cls, clean: Pixels, changed: Pixels | Floats, space: Space, **known: Any) -> "Case":
        before, after = space.from_levels(clean), space.from_levels(changed)
        way = np.sign(after - before) * np.sign(before.clip(0, 1) - before)
        detectors = RangeGap(), MidpointShift(), ZeroCount(space=space.name)
        gap, shift, zero_share = (float(one.score([changed])[0]) for one in detectors)
        return cls(
            **known,
            linf=float(np.abs(after - before).max()),
            extremes=space.from_levels(np.array(channel_extremes(changed))).tolist(),
            zeros=int(np.count_nonzero(np.abs(after) < 1e-9)),
            is_natural=ruin(clean, changed) is None,
            fading=float((way[way != 0] > 0).mean()) if way.any() else 0.0,
            range_gap=gap,
            midpoint_shift=shift,
            zero_share=zero_share,
        )

    def fools(self, network: str) -> bool:
        return self.answers[network] != self.label
