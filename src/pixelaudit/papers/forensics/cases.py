"""What the tables need to know about each changed image, kept so that a stopped job goes on."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pixelaudit.core.arrays import Floats, Pixels, channel_extremes
from pixelaudit.core.files import replacing, slug, write_json
from pixelaudit.core.likeness import ruin
from pixelaudit.core.png import encode_png, read_png
from pixelaudit.core.spaces import Space
from pixelaudit.defences.detectors import MidpointShift, RangeGap, ZeroCount
from pixelaudit.papers.forensics.rows import Row
from pixelaudit.papers.reproduction import name_if_targeted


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


class Casebook:
    def __init__(self, folder: Path, row: Row, setup: str) -> None:
        name = f"{row.network}-{name_if_targeted(slug(str(row)), row.is_targeted)}-{setup}"
        self._path, self._pictures = folder / f"cases/{name}.json", folder / "pictures"
        stored = json.loads(self._path.read_bytes()) if self._path.exists() else {}
        self.cases: dict[int, Case | None] = {int(i): c and Case(**c) for i, c in stored.items()}

    def add(self, index: int, case: Case | None, image: Pixels | None) -> None:
        """The first image is kept too, for the figures."""
        if image is not None and not any(self.cases.values()):
            with replacing(self._picture_of(index)) as draft:
                draft.write_bytes(encode_png(image))
        self.cases[index] = case
        write_json(self._path, {index: case and asdict(case) for index, case in self.cases.items()})

    def picture(self) -> tuple[int, Pixels] | None:
        """The first image's place, and what became of it."""
        index = next((index for index, case in self.cases.items() if case), None)
        return None if index is None else (index, read_png(self._picture_of(index)))

    def _picture_of(self, index: int) -> Path:
        return self._pictures / f"{self._path.stem}-of-{index}.png"
