"""The work that a run has left, cut into shards."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, repeat
from typing import NamedTuple

import numpy as np

from pixelaudit.attacks.base import Round
from pixelaudit.core.arrays import Pixels
from pixelaudit.core.outcome import Outcome
from pixelaudit.engine.later_rounds import Lessons, lessons_for
from pixelaudit.engine.plan import Plan
from pixelaudit.engine.prepare import Setup
from pixelaudit.engine.subjects import Item, Revisit, read_item
from pixelaudit.engine.worker import Shard
from pixelaudit.store import RunReader

_KEPT_IMAGES, _KEPT_BYTES = 2000, 150 * 2**20
_PHOTO_BYTES = 2**25  # a shard ends early once its photos take this much
_FIRST_SHARD = 12  # it is small, so that the pace is known early


class Work(NamedTuple):
    """One round's."""

    shards: Iterator[Shard]
    images: int  # in those shards
    total: int  # outcomes
    done: int
    better: set[str]  # the names of the searches that outdid the first round


class WorkQueue:
    def __init__(self, setup: Setup, indices: Sequence[int], plan: Plan, run: RunReader) -> None:
        self._setup, self._indices, self._run = setup, indices, run
        self._plan = plan
        self._families = {str(attack): attack.family for attack in plan.attacks}
        self._on_files = {str(attack) for attack in plan.attacks if attack.file}
        self._is_done = {text: np.zeros(len(setup.dataset), bool) for text in self._families}
        for text, is_done in self._is_done.items():
            is_done[run.samples_of(text)] = True
        self.total = len(indices) * len(self._families)
        self.done = sum(int(is_done.sum()) for is_done in self._is_done.values())
        # The run holds a sample of its clean images, fooled or not, for later measurements.
        count = min(len(indices), _KEPT_IMAGES, _KEPT_BYTES // setup.first.size)
        self._kept = set(
            np.random.default_rng(run.info.seed).choice(indices, count, False).tolist()
        )
        self._pictures: dict[int, Pixels] = {}

    def work(self, round: Round) -> Work:
        """Call it when the round before has ended."""
        if round == Round.FIRST:
            is_finished = np.all(list(self._is_done.values()), axis=0)
            due = {index for index in self._indices if not is_finished[index]}
            shards = self._shards(self._indices, due, self._item, [_FIRST_SHARD])
            return Work(shards, len(due), self.total, self.done, set())
        lessons = lessons_for(self._run, self._plan, round)
        assigned = lessons.assignments
        counts = {i: sum(len(a.attacks) for a in own.values()) for i, own in assigned.items()}
        due = {index for index, count in counts.items() if count}
        shards = self._shards(list(assigned), due, partial(self._revisit, round, lessons), ())
        return Work(shards, len(due), sum(counts.values()), 0, lessons.better)

    def _shards(
        self, indices: Sequence[int], due: set[int], read: Callable[[int], Item],
        first_sizes: Sequence[int],
    ) -> Iterator[Shard]:  # fmt: skip
        """A shard has the same images in a resumed run as in an unbroken one, less those done."""
        size, start = self._plan.shard_size, 0
        sizes = chain(first_sizes, repeat(size))
        while part := indices[start : start + min(next(sizes), size)]:
            start += len(part)
            shard: list[Item] = []
            for index in filter(due.__contains__, part):
                shard.append(read(index))
                if sum(i.photo.nbytes for i in shard if i.photo is not None) > _PHOTO_BYTES:
                    yield shard
                    shard = []
            if shard:
                yield shard

    def pictures_for(self, outcomes: Sequence[Outcome]) -> dict[int, Pixels]:
        """The clean images to keep along with these, each once."""
        judged = {outcome.index for outcome in outcomes if outcome.sample.digest}
        return {index: self._pictures.pop(index) for index in judged & self._pictures.keys()}

    def _item(self, index: int) -> Item:
        item = self._read(index, [t for t, is_done in self._is_done.items() if not is_done[index]])
        if index in self._kept and item.clean is not None:
            self._pictures[index] = item.clean
        return item

    def _read(self, index: int, left: list[str]) -> Item:
        item = read_item(self._setup, index, with_photo=not self._on_files.isdisjoint(left))
        return replace(item, done=self._done(index, left))

    def _revisit(self, round: Round, lessons: Lessons, index: int) -> Item:
        assigned = lessons.assignments[index]
        left = [text for assignment in assigned.values() for text in assignment.attacks]
        images = self._run.info.images
        earlier = {text: next(self._run.outcomes(text, index)) for text in left}
        for text, outcome in earlier.items():
            if outcome.details.get("round", 0) >= round:  # it has the round again, with its cap
                queries, gradients = outcome.details["first_round"]
                earlier[text] = replace(outcome, queries=queries, gradients=gradients)
        revisit = Revisit(round, images, earlier, assigned, lessons.better)
        return replace(self._read(index, left), revisit=revisit)

    def _done(self, index: int, left: list[str]) -> dict[str, Outcome | None]:
        families = {self._families[text] for text in left}
        return {
            text: next(self._run.outcomes(text, index)) if family in families else None
            for text, family in self._families.items()
            if text not in left
        }
