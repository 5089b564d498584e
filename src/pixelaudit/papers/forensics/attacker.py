"""Carries out the paper's attacks on one network, soundly and in the faulty set-up."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

import pixelaudit as pa
from pixelaudit.attacks import parse
from pixelaudit.core.arrays import Floats, Pixels
from pixelaudit.papers.forensics import faulty
from pixelaudit.papers.forensics.network import Network
from pixelaudit.papers.forensics.rows import Row
from pixelaudit.papers.reproduction import Size, name_if_targeted
from pixelaudit.report.progress import ProgressDisplay

_PGD_STEPS, _PGD_STEP, _BATCH = 7, 2, 4
# For CW-L2 and CW-L-inf. Only the full size has the paper's 9 searches of 1,000 steps.
SEARCHES = {
    "full": ("steps=1000,searches=9", "steps=1000"),
    "default": ("steps=20,searches=1,constant=10,queries=40", "steps=10,constant=1,queries=40"),
    "tiny": ("steps=4,searches=1,constant=10,queries=8", "steps=2,constant=1,queries=8"),
}


class Change(NamedTuple):
    place: int  # of the image in the data
    levels: Pixels | Floats | None  # None if the attack gave nothing
    is_confident: bool = True


@dataclass(frozen=True)
class Attacker:
    network: Network
    indices: Sequence[int]  # of images that it gets right
    folder: Path
    size: Size
    seed: int
    progress: bool

    def sound_text(self, row: Row) -> str:
        l2, linf = SEARCHES[self.size]
        # The paper's eps of 8 and 16 are meant as grey levels; its others are in the model's units.
        levels = row.eps if row.eps in (8, 16) else round(row.eps * self.network.space.unit[0], 6)
        levels = min(int(levels), 254)
        step = _PGD_STEP if levels <= 16 else levels // 4
        text = {
            "FGSM": f"fgsm:eps={levels}/255",
            "PGD": f"pgd:eps={levels}/255,steps={_PGD_STEPS},step_size={step}/255,"
            "random_start=false,stop=never",
            "CW-L2": f"cw-l2:{l2},confidence={row.confidence}",
            "CW-Linf": f"cw-linf:{linf}",
        }[row.method]
        return str(parse(f"{text},target=random" if row.is_targeted else text))

    def sound(self, name: str, rows: Sequence[Row]) -> dict[Row, Iterator[Change]]:
        """One audit for them all."""
        run = self._audit(name, rows)
        return {
            row: (
                Change(int(o.name), o.image, o.reason != pa.StopReason.LESS_CONFIDENT)
                for o in run.outcomes_of(self.sound_text(row))
            )
            for row in rows
        }

    def faulty_steps(self, row: Row, indices: Sequence[int]) -> Iterator[Change]:
        network = self.network
        step = _PGD_STEP if row.eps >= 1 else _PGD_STEP / network.space.unit[0]
        steps = (row.eps, 1) if row.method == "FGSM" else (step, _PGD_STEPS)
        for start in range(0, len(indices), _BATCH):
            part = indices[start : start + _BATCH]
            clean = np.stack(list(map(network.image, part)))
            classes = np.array([self._class_for(row, index) for index in part])
            job = network.backend, network.space, clean, classes, row.is_targeted, row.eps
            yield from map(Change, part, faulty.clipped_steps(*job, *steps))

    def faulty_search(self, row: Row) -> Iterator[Change]:
        """The clip alone may fool it. If the search finds nothing, the clipped image stays."""
        sliver = faulty.Sliver(self.network.backend, self.network.space)
        run = self._audit(name_if_targeted("faulty-search", row.is_targeted), [row], sliver)
        for outcome in run.outcomes_of(self.sound_text(row)):
            start = sliver.squeezed(self.network.image(index := int(outcome.name)))
            yield Change(index, sliver.levels(start if outcome.image is None else outcome.image))

    def _audit(
        self, name: str, rows: Sequence[Row], sliver: faulty.Sliver | None = None
    ) -> pa.Result:
        network = self.network

        def read(place: int) -> Pixels:
            image = network.image(self.indices[place])
            return image if sliver is None else sliver.squeezed(image)

        # With its label, an image that the clip has ruined would never be led to its target.
        is_labelled = sliver is None or not rows[0].is_targeted
        labels = np.array(list(map(network.label, self.indices))) if is_labelled else None
        names = list(map(str, self.indices))
        data = pa.Dataset(network.data.source, names, read, 3, labels, has_model_indices=True)
        ProgressDisplay(0, self.progress).say(f"\n{network.title}: {name}")
        return pa.audit(
            network.model if sliver is None else sliver.as_model(), data,
            attacks=list(map(self.sound_text, rows)), seed=self.seed, allow_chance=True,
            out=self.folder / "runs" / network.role / name, progress=self.progress,
        )  # fmt: skip

    def _class_for(self, row: Row, index: int) -> int:
        """The label, or a random other class."""
        label, count = self.network.label(index), self.network.classes.count
        shift = np.random.default_rng([self.seed, index]).integers(1, count)
        return int(label + shift) % count if row.is_targeted else label
