"""Which worker owes which outcomes, and what becomes of them when it dies."""

from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

from pixelaudit.core.outcome import Outcome
from pixelaudit.engine.subjects import Item
from pixelaudit.engine.worker import Shard

# One death is taken for bad luck. From the second on, an image of the shard may be the cause.
_SUSPECT, _GUILTY = 2, 3
_DIED = "each Ray worker that took this image died"


@dataclass(eq=False)
class _Debt:
    items: dict[int, Item]  # those that still lack an outcome
    deaths: int = 0


class Ledger:
    def __init__(self, shards: Iterator[Shard], attacks: Sequence[str]) -> None:
        self._fresh, self._attacks = shards, attacks
        self._waiting: deque[_Debt] = deque()
        self._owed: dict[Hashable, list[_Debt]] = {}

    def has_work(self) -> bool:
        """Reads a shard ahead, so that no worker waits for the disk."""
        if not self._waiting and (shard := next(self._fresh, None)):
            self._waiting.append(_Debt({item.sample.index: item for item in shard}))
        return bool(self._waiting)

    def owes(self, worker: Hashable) -> bool:
        return bool(self._owed.get(worker))

    @property
    def is_settled(self) -> bool:
        return not self.has_work() and not any(self._owed.values())

    def lend(self, worker: Hashable) -> Shard | None:
        """Its next shard, if it may have one. A suspect runs alone, to take no other with it."""
        held = self._owed.setdefault(worker, [])
        if not self.has_work():
            return None
        if held and any(debt.deaths >= _SUSPECT for debt in [self._waiting[0], *held]):
            return None
        held.append(self._waiting.popleft())
        return list(held[-1].items.values())

    def repay(self, worker: Hashable, outcomes: Sequence[Outcome]) -> None:
        held = self._owed[worker]
        for outcome in outcomes:
            items = next(debt.items for debt in held if outcome.index in debt.items)
            item = items[outcome.index]
            items[outcome.index] = replace(item, done={**item.done, outcome.attack: outcome})
            if len(items[outcome.index].done) == len(self._attacks):
                del items[outcome.index]
        held[:] = [debt for debt in held if debt.items]

    def write_off(self, worker: Hashable) -> list[Outcome]:
        """Hands a dead worker's shards on. Returns the errors of images that keep killing."""
        errors = []
        for debt in self._owed.pop(worker, []):
            deaths, items = debt.deaths + 1, list(debt.items.items())
            if deaths >= _GUILTY and len(items) == 1:
                errors += items[0][1].error(_DIED).outcomes(self._attacks)
                continue
            middle = len(items) // 2 if deaths >= _SUSPECT else 0
            parts = filter(None, (items[middle:], items[:middle]))
            self._waiting.extendleft(_Debt(dict(part), deaths) for part in parts)
        return errors
