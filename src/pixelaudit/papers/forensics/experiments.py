"""Runs each of the paper's attacks in both set-ups, and keeps what came of each image."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pixelaudit.api.audit import audit
from pixelaudit.attacks import parse
from pixelaudit.core.arrays import Floats, Pixels, to_bytes
from pixelaudit.core.differences import differences
from pixelaudit.core.errors import InputError
from pixelaudit.core.files import replacing
from pixelaudit.core.spaces import Space
from pixelaudit.data import Dataset
from pixelaudit.defences.detectors import channel_extremes
from pixelaudit.engine.prepare import Setup
from pixelaudit.engine.subjects import read_item
from pixelaudit.models import Model
from pixelaudit.models.torch_module import TorchBackend
from pixelaudit.papers.forensics import faulty
from pixelaudit.papers.forensics.cases import Case
from pixelaudit.papers.forensics.rows import EXTREMES, LIMITS, Row, transfer_rows
from pixelaudit.papers.reproduction import Effort
from pixelaudit.report.progress import ProgressDisplay
from pixelaudit.store.png import encode_png, read_png
from pixelaudit.store.writer import slug

FAULTY, SOUND = "faulty", "sound"
_PAPERS_IMAGES, _PGD_STEPS, _BATCH = 1000, 7, 4
# Images at the default size.
_FOR_STEPS, _FOR_SEARCHES = 32, 8
_CW = {
    "full": ("steps=1000,searches=9", "steps=1000"),
    "default": ("steps=20,searches=1,constant=10,queries=40", "steps=10,constant=1,queries=40"),
    "tiny": ("steps=4,searches=1,constant=10,queries=8", "steps=2,constant=1,queries=8"),
}


@dataclass(frozen=True)
class Network:
    role: str
    title: str
    setup: Setup
    space: Space

    @property
    def backend(self) -> TorchBackend:
        assert isinstance(self.setup.model.backend, TorchBackend)
        return self.setup.model.backend

    def image(self, index: int) -> Pixels:
        item = read_item(self.setup, index)
        if item.clean is None:
            raise InputError(f"{item.sample.name} is {item.problem}: mend or remove it")
        return item.clean

    def label(self, index: int) -> int:
        assert self.setup.label_of is not None
        return self.setup.label_of(index)


class _Change(NamedTuple):
    image: int  # its place in the data
    levels: Pixels | Floats | None  # None if the attack gave nothing
    is_confident: bool = True


@dataclass
class Experiments:
    folder: Path
    networks: Mapping[str, Network]
    indices: Sequence[int]  # of the clean images that are measured; fewer are attacked
    effort: Effort
    seed: int
    progress: bool
    # For each attack and set-up, each attacked image's case.
    cases: dict[tuple[Row, str], dict[int, Case | None]] = field(default_factory=dict)

    def examples(self, row: Row, setup: str) -> list[Case]:
        """Those that fooled the network that was attacked."""
        return [case for case in self.changed(row, setup) if case.fools(row.network)]

    def changed(self, row: Row, setup: str) -> list[Case]:
        return [case for case in self.cases[row, setup].values() if case is not None]

    def picture(self, row: Row, setup: str) -> tuple[int, Pixels] | None:
        """The first image that it changed: its place, and what became of it."""
        paths = self.folder.glob(f"pictures/{self._name(row, setup)}-of-*.png")
        return min(
            ((int(path.stem.split("-")[-1]), read_png(path)) for path in paths),
            default=None,
            key=lambda found: found[0],
        )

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
        for index in sorted({*self._sample(_FOR_STEPS), *self._sample(_FOR_SEARCHES)}):
            images = {role: network.image(index) for role, network in self.networks.items()}
            answers = {role: self._answer(role, image) for role, image in images.items()}
            for role, network in self.networks.items():
                known = {"label": network.label(index), "answers": answers, "is_confident": True}
                found[role][index] = Case.of(images[role], images[role], network.space, **known)
        return found

    def run(self) -> None:
        self._require_same_job()
        for role, network in self.networks.items():
            main = [row for aimed in (False, True) for row in transfer_rows(role, aimed)]
            extra = [r for r in [*LIMITS, *EXTREMES] if r and r.network == role and r not in main]
            stepped = [row for row in main if row.eps]
            for name, rows, count in (
                ("steps", stepped, _FOR_STEPS),
                ("large-steps", extra, _FOR_SEARCHES),
                ("searches", [row for row in main if not row.eps], _FOR_SEARCHES),
            ):
                right = [i for i in self._sample(count) if not self.clean[role][i].fools(role)]
                self._run_group(network, name, rows, right, transfers=rows is not extra)

    def _run_group(
        self, network: Network, name: str, rows: list[Row], indices: list[int], transfers: bool
    ) -> None:
        texts = {row: str(parse(self._sound_attack(row, network.space))) for row in rows}
        run = self._audit(network, name, network.setup.model, indices, list(texts.values()))
        twins: dict[str, Row] = {}
        for row, text in texts.items():
            twin = twins.setdefault(text, row)
            changes = (
                _Change(int(o.name), o.image, o.reason != "less confident") for o in run(text)
            )
            self.cases[row, SOUND] = self.cases.get((twin, SOUND)) or self._gather(
                row, SOUND, indices, lambda _, changes=changes: changes, transfers
            )
            if row.method == "CW-L2":
                # The paper's came from another library, and its small distances rule out the clip.
                self.cases[row, FAULTY] = self.cases[row, SOUND]
                continue
            attack = self._faulty_search if row.method == "CW-Linf" else self._faulty_steps
            self.cases[row, FAULTY] = self._gather(
                row, FAULTY, indices, lambda left, a=attack, r=row: a(r, left, indices), transfers
            )

    def _sound_attack(self, row: Row, space: Space) -> str:
        target = ",target=random" * row.is_targeted
        l2, linf = _CW[self.effort.size]
        if row.method == "CW-L2":
            return f"cw-l2:{l2},confidence={row.confidence}{target}"
        if row.method == "CW-Linf":
            return f"cw-linf:{linf}{target}"
        # The paper's eps of 8 and 16 are meant as grey levels; its others are in the model's units.
        levels = min(int(row.eps if row.eps in (8, 16) else round(row.eps * space.unit[0], 6)), 254)
        if row.method == "FGSM":
            return f"fgsm:eps={levels}/255{target}"
        step = 2 if levels <= 16 else levels // 4
        steps = f"steps={_PGD_STEPS},step_size={step}/255,random_start=false,stop=never"
        return f"pgd:eps={levels}/255,{steps}{target}"

    def _faulty_steps(self, row: Row, left: list[int], _: list[int]) -> Iterator[_Change]:
        network = self.networks[row.network]
        step = row.eps if row.method == "FGSM" else 2 if row.eps >= 1 else 2 / network.space.unit[0]
        steps = 1 if row.method == "FGSM" else _PGD_STEPS
        for start in range(0, len(left), _BATCH):
            part = left[start : start + _BATCH]
            clean = np.stack(list(map(network.image, part)))
            classes = np.array([self._class_for(row, index) for index in part])
            changed = faulty.clipped_steps(
                network.backend,
                network.space,
                clean,
                classes,
                row.is_targeted,
                row.eps,
                step,
                steps,
            )
            yield from map(_Change, part, changed)

    def _faulty_search(self, row: Row, _: list[int], indices: list[int]) -> Iterator[_Change]:
        """The clip alone may fool it. If the search finds nothing, the clipped image stays."""
        network = self.networks[row.network]
        sliver = faulty.Sliver(network.backend, network.space)
        text = str(parse(self._sound_attack(row, network.space)))
        name = f"faulty-search{'-targeted' * row.is_targeted}"
        run = self._audit(
            network, name, sliver.as_model(), indices, [text], sliver, row.is_targeted
        )
        for outcome in run(text):
            start = sliver.squeezed(network.image(index := int(outcome.name)))
            yield _Change(index, sliver.levels(start if outcome.image is None else outcome.image))

    def _audit(
        self, network: Network, name: str, model: Model, indices: list[int], attacks: list[str],
        sliver: faulty.Sliver | None = None, ignores_labels: bool = False,
    ) -> Any:  # fmt: skip
        """Returns what reads one attack's outcomes."""

        def read(place: int) -> Pixels:
            image = network.image(indices[place])
            return image if sliver is None else sliver.squeezed(image)

        if not indices:
            return lambda _: ()
        labels = None if ignores_labels else np.array(list(map(network.label, indices)))
        data = Dataset(network.setup.dataset.source, list(map(str, indices)), read, 3, labels)
        ProgressDisplay(0, self.progress).say(f"\n{network.title}: {name}")
        return audit(
            model, data, attacks=attacks, seed=self.seed, allow_chance=True,
            out=self.folder / "runs" / network.role / name, progress=self.progress,
        ).store.outcomes  # fmt: skip

    def _gather(
        self, row: Row, setup: str, indices: list[int], attack: Any, transfers: bool
    ) -> dict[int, Case | None]:
        """The cases that are stored, and those that `attack` gives for the images that are left."""
        path = self.folder / "cases" / f"{self._name(row, setup)}.json"
        stored = json.loads(path.read_bytes()) if path.exists() else {}
        left = [index for index in indices if str(index) not in stored]
        network, changes = self.networks[row.network], attack(left) if left else ()
        what = f"measured: {network.title}, {row}, {setup}"
        with ProgressDisplay(len(left), self.progress, what=what) as display:
            for index, levels, is_confident in (c for c in changes if str(c.image) not in stored):
                case = None
                if levels is not None:
                    image = to_bytes(levels)
                    asked = self.networks if transfers else [row.network]
                    answers = {role: self._answer(role, image) for role in asked}
                    known = {"label": network.label(index), "is_confident": is_confident}
                    case = Case.of(
                        network.image(index), levels, network.space, answers=answers, **known
                    )
                    if not any(stored.values()):
                        picture = self.folder / f"pictures/{path.stem}-of-{index}.png"
                        with replacing(picture) as draft:
                            draft.write_bytes(encode_png(image))
                stored[str(index)] = case and asdict(case)
                with replacing(path) as draft:
                    draft.write_text(json.dumps(stored), encoding="utf-8")
                display.advance(1)
        return {index: stored[str(index)] and Case(**stored[str(index)]) for index in indices}

    def _require_same_job(self) -> None:
        first = next(iter(self.networks.values()))
        job: dict[str, Any] = {
            "size": self.effort.size,
            "seed": self.seed,
            "images": len(first.setup.dataset),
        }
        job |= {f"{r} weights digest": n.backend.weights_digest() for r, n in self.networks.items()}
        path = self.folder / "job.json"
        if path.exists() and (changed := differences(json.loads(path.read_bytes()), job)):
            raise InputError(
                f"{self.folder} was begun with {', '.join(changed)}: choose another --out"
            )
        with replacing(path) as draft:
            draft.write_text(json.dumps(job), encoding="utf-8")

    def _sample(self, default: int) -> list[int]:
        dataset = next(iter(self.networks.values())).setup.dataset
        return dataset.sample(self.effort.images(default, _PAPERS_IMAGES), self.seed)

    def _answer(self, role: str, image: Pixels) -> int:
        return int(self.networks[role].setup.model.classify([image])[0].argmax())

    def _class_for(self, row: Row, index: int) -> int:
        """The label, or a random other class."""
        network = self.networks[row.network]
        count = network.setup.classes.count
        shift = np.random.default_rng([self.seed, index]).integers(1, count) * row.is_targeted
        return int(network.label(index) + shift) % count

    @staticmethod
    def _name(row: Row, setup: str) -> str:
        return f"{row.network}-{slug(str(row))}{'-targeted' * row.is_targeted}-{setup}"
