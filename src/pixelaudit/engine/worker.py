"""Attacks shards of images. The same code runs in this process and in each actor of a cluster."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import NamedTuple, Protocol, TypeAlias

from pixelaudit.attacks.base import Attack, ModelTraits, Round
from pixelaudit.core.outcome import Outcome
from pixelaudit.core.threat import L0
from pixelaudit.core.upload import Upload
from pixelaudit.engine.control import saved_again
from pixelaudit.engine.escalation import Escalation, Step, families, steps_of
from pixelaudit.engine.plan import Config, Plan, make_plan
from pixelaudit.engine.subjects import Item, Unattacked, subjects
from pixelaudit.engine.task import searches_per_image
from pixelaudit.oracle.access import Access
from pixelaudit.oracle.files.searches import run_on_files
from pixelaudit.oracle.oracle import run_attack
from pixelaudit.oracle.search import Search, Subject

Shard: TypeAlias = Sequence[Item]

_SHARDS_IN_A_STREAM = 8


class Progress(NamedTuple):
    finished: list[Outcome]
    under_way: float = 0  # the running tasks, each as the share of its budget that is spent
    # The images of the shards that have just ended, and the time that those took.
    timed_images: int = 0
    timed_seconds: float = 0


Report: TypeAlias = Callable[[Progress], None]


class Executor(Protocol):
    """Gives each image of each shard every attack that it has not had, exactly once."""

    plan: Plan
    workers: int

    def run(self, shards: Iterator[Shard], report: Report) -> None: ...


class Worker:
    """By itself, it is the local executor."""

    workers = 1

    def __init__(self, config: Config) -> None:
        assert config.model.classes is not None
        self._classes, self._seed = config.model.classes, config.seed
        self._service = config.service
        attacks = config.attacks_for(ModelTraits("gradients", config.searched_shape))
        self._access = Access(config.model, config.first, attacks, config.options)
        self.plan = make_plan(config, self._access)
        self._images = 0  # in the shards under way

    def run(self, shards: Iterator[Shard], report: Report) -> None:
        """All of the shards are of one round."""
        first, *others = groups = families(self.plan.attacks)
        # Then the last searches of one shard share their batches with the first of the next.
        is_streamed = len(first) == 1 and not others and isinstance(first[0].threat_model, L0)
        is_streamed &= first[0].upload is None
        for shard in shards:
            started, self._images = time.perf_counter(), 0
            revisit = shard[0].revisit
            round, better = (revisit.round, revisit.better) if revisit else (Round.FIRST, ())
            is_full = len(shard) == self.plan.shard_size
            more = islice(shards, _SHARDS_IN_A_STREAM - 1 if is_streamed and is_full else 0)
            judged: Iterable[tuple[Item, Subject]]
            judged = (pair for s in chain([shard], more) for pair in self._subjects(s, report))
            judged = judged if is_streamed else list(judged)
            controls: dict[tuple[int, Upload], Subject | Unattacked] = {}
            for family in groups:
                steps = steps_of(family, self.plan.model, round, better)
                own = self._photos(family, judged, controls, report) if family[0].file else judged
                self._escalate(family, steps, own, report)
            report(Progress([], 0, self._images, time.perf_counter() - started))

    def _subjects(self, shard: Shard, report: Report) -> list[tuple[Item, Subject]]:
        judged = subjects(self._access.clean_judge, self._access.breaker, shard)
        texts, self._images = list(map(str, self.plan.attacks)), self._images + len(shard)
        report(
            Progress([o for s in judged if isinstance(s, Unattacked) for o in s.outcomes(texts)])
        )
        return [(item, s) for item, s in zip(shard, judged, strict=True) if isinstance(s, Subject)]

    def _photos(
        self, family: list[Attack], judged: Iterable[tuple[Item, Subject]],
        controls: dict[tuple[int, Upload], Subject | Unattacked], report: Report,
    ) -> Iterator[tuple[Item, Subject]]:  # fmt: skip
        """Those that pass the control of a family of file attacks."""
        texts, upload = list(map(str, family)), family[0].upload
        assert upload is not None
        for item, subject in judged:
            if item.done.keys() >= set(texts):
                continue
            if (key := (item.sample.index, upload)) not in controls:
                controls[key] = saved_again(item, subject, upload, self._access, self._service)
            if isinstance(control := controls[key], Subject):
                yield item, control
            else:
                report(Progress(control.outcomes(texts)))

    def _escalate(
        self,
        family: list[Attack],
        steps: list[Step],
        judged: Iterable[tuple[Item, Subject]],
        report: Report,
    ) -> None:
        queue = _Searches(
            Escalation(family, steps, item, subject, self._classes, self._seed)
            for item, subject in judged
            if any(str(attack) not in item.done for attack in family)
        )
        each = searches_per_image(family[0], self._classes.count)

        def note(ended: list[Search], under_way: float) -> None:
            queue.note_ended(ended)
            # A gradient's last bits depend on its batch. So that a resumed run has the same
            # batches, an Lp attack's outcomes are stored for a whole shard at a time.
            finished = queue.take_outcomes() if isinstance(family[0].threat_model, L0) else []
            report(Progress(finished, len(queue.outcomes) + under_way / each))

        # A family that the round does not concern has no steps, and no images either.
        for step in steps:
            if (upload := step.attack.upload) is None:
                run_attack(step.stage.attack, self._access, queue, note)
            else:
                run_on_files(step.stage.attack, upload, self._access, self._service, queue, note)
            queue.next_step()
        report(Progress(queue.take_outcomes()))


class _Searches(Iterator[Search]):
    """The searches that wait for the present step. It may run dry and fill again, as waves end."""

    def __init__(self, escalations: Iterator[Escalation]) -> None:
        self._escalations, self._place = escalations, 0
        self._later: list[Escalation] = []
        self._waiting: deque[Search] = deque()
        self._owners: dict[Search, Escalation] = {}
        self.outcomes: list[Outcome] = []

    def __next__(self) -> Search:
        while not self._waiting:
            self._advance(next(self._escalations))
        return self._waiting.popleft()

    def note_ended(self, ended: list[Search]) -> None:
        for search in ended:
            if (escalation := self._owners.pop(search)).task.note_end():
                self._advance(escalation)

    def next_step(self) -> None:
        """In a fixed order, so that the batches do not hang on which search ended first."""
        self._escalations = iter(sorted(self._later, key=lambda escalation: escalation.digest))
        self._later, self._place = [], self._place + 1

    def take_outcomes(self) -> list[Outcome]:
        outcomes, self.outcomes = self.outcomes, []
        return outcomes

    def _advance(self, escalation: Escalation) -> None:
        if escalation.place == self._place and not escalation.is_finished:
            if wave := escalation.task.next_wave():
                self._waiting += wave
                self._owners |= dict.fromkeys(wave, escalation)
                return
            escalation.move_on()
        if escalation.is_finished:
            self.outcomes += escalation.outcomes()
        else:
            self._later.append(escalation)
