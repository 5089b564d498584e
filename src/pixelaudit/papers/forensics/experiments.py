"""Runs each of the paper's attacks in both set-ups, and keeps what came of each image."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

import pixelaudit as pa
from pixelaudit.core.arrays import Floats, Pixels, channel_extremes, to_bytes
from pixelaudit.papers.forensics.attacker import Attacker, Change
from pixelaudit.papers.forensics.cases import Case, Casebook
from pixelaudit.papers.forensics.network import Network
from pixelaudit.papers.forensics.rows import EXTREMES, LIMITS, VGG, Row, transfer_rows
from pixelaudit.papers.reproduction import Effort
from pixelaudit.report.progress import ProgressDisplay

SETUPS = FAULTY, SOUND = "faulty", "sound"
_PAPERS_IMAGES = 1000
# Images at the default size: for FGSM and PGD, and for the CW attacks.
_MANY, _FEW = 32, 8
_SHARES = {VGG: 0.5}  # each of its passes costs three or four of the others'


@dataclass
class Experiments:
    folder: Path
    networks: Mapping[str, Network]
    data: pa.Dataset
    indices: Sequence[int]  # of the clean images that are measured; fewer are attacked
    effort: Effort
    seed: int
    progress: bool
    # For each attack and set-up, each attacked image's case.
    cases: dict[tuple[Row, str], dict[int, Case | None]] = field(default_factory=dict)

    def examples(self, row: Row, setup: str) -> list[Case]:
        """Those that fooled the network that was attacked, with the confidence asked for."""
        return [c for c in self.changed(row, setup) if c.fools(row.network) and c.is_confident]

    @property
    def pooled(self) -> str:
        return f"The networks are {', '.join(n.title for n in self.networks.values())}."

    def changed(self, row: Row, setup: str) -> list[Case]:
        return [case for case in self.cases[row, setup].values() if case is not None]

    def picture(self, row: Row, setup: str) -> tuple[int, Pixels] | None:
        return Casebook(self.folder, row, setup).picture()

    @cached_property
    def clean_extremes(self) -> dict[str, Floats]:
        """For each network, in grey levels: (image, minimum or maximum, channel)."""
        return {
            role: np.array([channel_extremes(network.image(index)) for index in self.indices])
            for role, network in self.networks.items()
        }

    @cached_property
    def clean(self) -> dict[str, dict[int, Case]]:
        """For each network, the images that may be attacked."""
        found: dict[str, dict[int, Case]] = {role: {} for role in self.networks}
        for index in sorted({*self._sample(_MANY), *self._sample(_FEW)}):
            images = {role: network.image(index) for role, network in self.networks.items()}
            answers = {role: self.networks[role].answer(image) for role, image in images.items()}
            for role, network in self.networks.items():
                known = {"label": network.label(index), "answers": answers, "is_confident": True}
                found[role][index] = Case.of(images[role], images[role], network.space, **known)
        return found

    def run(self) -> None:
        for role, network in self.networks.items():
            main = [row for aimed in (False, True) for row in transfer_rows(role, aimed)]
            extra = [r for r in [*LIMITS, *EXTREMES] if r and r.network == role and r not in main]
            for name, rows, count in (
                ("steps", [row for row in main if row.eps], _MANY),
                ("large-steps", extra, _MANY),
                ("searches", [row for row in main if not row.eps], _FEW),
            ):
                sample = self._sample(count * _SHARES.get(role, 1))
                right = [i for i in sample if not self.clean[role][i].fools(role)]
                self.cases |= {(row, setup): {} for row in rows for setup in SETUPS}
                if right:
                    job = self.folder, self.effort.size, self.seed, self.progress
                    asked = [role] if rows is extra else list(self.networks)
                    self._run_group(Attacker(network, right, *job), name, rows, asked)

    def _run_group(self, attacker: Attacker, name: str, rows: list[Row], asked: list[str]) -> None:
        """`asked` are the networks that are shown each changed image."""
        twins: dict[str, Row] = {}  # rows that differ only in the unit of eps have one sound attack
        for row, changes in attacker.sound(name, rows).items():
            twin = twins.setdefault(attacker.sound_text(row), row)
            self.cases[row, SOUND] = self._measure(attacker, twin, SOUND, changes, asked)
            if row.method == "CW-L2":
                # The paper's came from another library, and its small distances rule out the clip.
                self.cases[row, FAULTY] = self.cases[row, SOUND]
                continue
            known = Casebook(self.folder, row, FAULTY).cases
            left = [index for index in attacker.indices if index not in known]
            changes = attacker.faulty_steps(row, left) if row.eps else attacker.faulty_search(row)
            self.cases[row, FAULTY] = self._measure(attacker, row, FAULTY, changes, asked)

    def _measure(
        self, attacker: Attacker, row: Row, setup: str, changes: Iterable[Change], asked: list[str]
    ) -> dict[int, Case | None]:
        network, book = attacker.network, Casebook(self.folder, row, setup)
        left = set(attacker.indices) - book.cases.keys()
        what = f"measured: {network.title}, {row}, {setup}"
        with ProgressDisplay(len(left), self.progress, what=what) as display:
            for index, levels, is_confident in (
                (c for c in changes if c.place in left) if left else ()
            ):
                case = image = None
                if levels is not None:
                    image = to_bytes(levels)
                    case = Case.of(
                        network.image(index), levels, network.space, label=network.label(index),
                        answers={role: self.networks[role].answer(image) for role in asked},
                        is_confident=is_confident,
                    )  # fmt: skip
                book.add(index, case, image)
                display.advance(1)
        return {index: book.cases[index] for index in attacker.indices}

    def _sample(self, default: float) -> list[int]:
        return self.data.sample(self.effort.images(default, _PAPERS_IMAGES), self.seed)
