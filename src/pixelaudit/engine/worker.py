"""Attacks shards of images. The same code runs in this process and in each actor of a cluster."""

from collections.abc import Iterator, Sequence
from typing import Protocol, TypeAlias

from pixelaudit.attacks.base import PixelAttack
from pixelaudit.attacks.faint.base import FaintAttack
from pixelaudit.engine.failures import Watch
from pixelaudit.engine.plan import Brief, Outline, make_plan
from pixelaudit.engine.scheduler import Round, Scheduler
from pixelaudit.engine.subjects import Item, Subject, Unattacked, subjects

Shard: TypeAlias = Sequence[Item]


class Executor(Protocol):
    """Gives each image of each shard every attack that it has not had, exactly once."""

    outline: Outline

    def rounds(self, shards: Iterator[Shard]) -> Iterator[Round]: ...


class Worker:
    """By itself, it is the local executor."""

    def __init__(self, brief: Brief) -> None:
        plan = make_plan(brief)
        self.outline, self._judge = plan.outline(), plan.clean_judge
        self._watch = Watch(brief.model, brief.first)
        self._texts = list(map(str, plan.attacks))
        self._pixel = {str(a): a for a in plan.attacks if isinstance(a, PixelAttack)}
        self._scheduler = self._faint = None
        if plan.scoring is not None:
            self._scheduler = Scheduler(brief.model, plan.scoring, self._watch, brief.seed)
        if plan.sight is not None:
            from pixelaudit.engine.faint_rounds import FaintRounds

            faint = [attack for attack in plan.attacks if isinstance(attack, FaintAttack)]
            self._faint = FaintRounds(plan.sight, faint, self._watch, brief.seed)

    def rounds(self, shards: Iterator[Shard]) -> Iterator[Round]:
        for shard in shards:
            yield from self.take(shard)
        yield from self.finish()

    def take(self, shard: Shard) -> Iterator[Round]:
        """Its last pixel searches stay running, to share their batches with the next shard's."""
        judged = subjects(self._judge, self._watch, shard)
        attacked = [subject for subject in judged if isinstance(subject, Subject)]
        if left_alone := [subject for subject in judged if isinstance(subject, Unattacked)]:
            yield Round([outcome for s in left_alone for outcome in s.outcomes(self._texts)])
        if self._scheduler is not None:
            for subject in attacked:
                for text, attack in self._pixel.items():
                    if text not in subject.done:
                        yield from self._scheduler.admit(subject, attack)
        if self._faint is not None:
            yield from self._faint.run(attacked)

    def finish(self) -> Iterator[Round]:
        if self._scheduler is not None:
            yield from self._scheduler.drain()
