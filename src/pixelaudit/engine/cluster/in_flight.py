"""Which worker has which shard, and what becomes of the shard when the worker dies."""

from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from pixelaudit.core.outcome import Outcome
from pixelaudit.engine.subjects import Item
from pixelaudit.engine.worker import Shard

# One death is taken for bad luck. From the second on, an image of the shard may be the cause.
_SUSPECT, _GUILTY = 2, 3
_DIED = "each Ray worker that took this image died"


class _Unfinished(NamedTuple):
    items: dict[int, Item]  # those that still lack an outcome
    deaths: int = 0


class InFlight:
    def __init__(self, shards: Iterator[Shard], attacks: Sequence[str]) -> None:
        self._fresh, self._attacks = shards, attacks
        self._waiting: deque[_Unfinished] = deque()
        self._held: dict[Hashable, _Unfinished] = {}

    def has_work(self) -> bool:
        """Reads a shard ahead, so that no worker waits for the disk."""
        if not self._waiting and (shard := next(self._fresh, None)):
            self._waiting.append(_Unfinished({item.sample.index: item for item in shard}))
        return bool(self._waiting)

    @property
    def is_empty(self) -> bool:
        return not self.has_work() and not self._held

    def assign(self, worker: Hashable) -> Shard | None:
        if not self.has_work():
            return None
        self._held[worker] = self._waiting.popleft()
        return list(self._held[worker].items.values())

    def note_finished(self, worker: Hashable, outcomes: Sequence[Outcome]) -> None:
        items = self._held[worker].items
        for outcome in outcomes:
            item = items[outcome.index]
            items[outcome.index] = replace(item, done={**item.done, outcome.attack: outcome})
            if len(items[outcome.index].done) == len(self._attacks):
                del items[outcome.index]
        if not items:
            del self._held[worker]

    def reassign(self, worker: Hashable) -> list[Outcome]:
        """Hands a dead worker's shard on. Returns the errors of an image that keeps killing."""
        shard = self._held.pop(worker, _Unfinished({}))
        deaths, items = shard.deaths + 1, list(shard.items.items())
        if deaths >= _GUILTY and len(items) == 1:
            return items[0][1].error(_DIED).outcomes(self._attacks)
        middle = len(items) // 2 if deaths >= _SUSPECT else 0
        parts = filter(None, (items[middle:], items[:middle]))
        self._waiting.extendleft(_Unfinished(dict(part), deaths) for part in parts)
        return []
