"""The work that a run has left, cut into shards."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from pixelaudit.core.arrays import Pixels
from pixelaudit.core.outcome import Outcome, Status
from pixelaudit.engine.plan import Plan
from pixelaudit.engine.prepare import Setup
from pixelaudit.engine.subjects import Item, read_item
from pixelaudit.engine.worker import Shard
from pixelaudit.store import RunReader

_KEPT_IMAGES, _KEPT_BYTES = 2000, 150 * 2**20


class WorkQueue:
    def __init__(self, setup: Setup, indices: Sequence[int], plan: Plan, run: RunReader) -> None:
        self._setup, self._indices, self._run = setup, indices, run
        self._size = plan.shard_size
        self._families = {str(attack): attack.family for attack in plan.attacks}
        self._is_done = {text: np.zeros(len(setup.dataset), bool) for text in self._families}
        for text, is_done in self._is_done.items():
            is_done[run.samples_of(text)] = True
        self.total = len(indices) * len(self._families)
        self.done = sum(int(is_done.sum()) for is_done in self._is_done.values())
        self.fooled = run.count_outcomes(Status.FOOLED)
        # The run holds a sample of its clean images, fooled or not, for later measurements.
        count = min(len(indices), _KEPT_IMAGES, _KEPT_BYTES // setup.first.size)
        self._kept = set(
            np.random.default_rng(run.info.seed).choice(indices, count, False).tolist()
        )
        self._pictures: dict[int, Pixels] = {}

    def shards(self) -> Iterator[Shard]:
        """A shard has the same images in a resumed run as in an unbroken one, less those done."""
        for start in range(0, len(self._indices), self._size):
            indices = np.array(self._indices[start : start + self._size])
            is_finished = np.all([is_done[indices] for is_done in self._is_done.values()], axis=0)
            if shard := [self._item(index) for index in indices[~is_finished].tolist()]:
                yield shard

    def pictures_for(self, outcomes: Sequence[Outcome]) -> dict[int, Pixels]:
        """The clean images to keep along with these, each once."""
        judged = {outcome.index for outcome in outcomes if outcome.sample.digest}
        return {index: self._pictures.pop(index) for index in judged & self._pictures.keys()}

    def _item(self, index: int) -> Item:
        item = read_item(self._setup, index)
        if index in self._kept and item.clean is not None:
            self._pictures[index] = item.clean
        has_heir: dict[str, bool] = defaultdict(bool)
        for text, is_done in self._is_done.items():
            has_heir[self._families[text]] |= not is_done[index]
        done = {
            text: next(self._run.outcomes(text, index)) if has_heir[self._families[text]] else None
            for text, is_done in self._is_done.items()
            if is_done[index]
        }
        return replace(item, done=done)
