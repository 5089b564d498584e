"""Attacks shards of images. The same code runs in this process and in each actor of a cluster."""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol, TypeAlias

from pixelaudit.attacks.base import Attack, L0Attack
from pixelaudit.core.outcome import Outcome
from pixelaudit.engine.plan import Config, Plan, make_plan
from pixelaudit.engine.subjects import Item, Unattacked, subjects
from pixelaudit.engine.task import Task, searches_per_image
from pixelaudit.oracle.access import Access
from pixelaudit.oracle.oracle import run_attack
from pixelaudit.oracle.search import Search, Subject

Shard: TypeAlias = Sequence[Item]


class Progress(NamedTuple):
    finished: list[Outcome]
    under_way: float = 0  # the running tasks, each as the share of its budget that is spent


Report: TypeAlias = Callable[[Progress], None]


class Executor(Protocol):
    """Gives each image of each shard every attack that it has not had, exactly once."""

    plan: Plan

    def run(self, shards: Iterator[Shard], report: Report) -> None: ...


class Worker:
    """By itself, it is the local executor."""

    def __init__(self, config: Config) -> None:
        assert config.model.classes is not None
        self._classes, self._seed = config.model.classes, config.seed
        self._access = Access(config.model, config.first, config.attacks, config.options)
        self.plan = make_plan(config, self._access)

    def run(self, shards: Iterator[Shard], report: Report) -> None:
        first, *others = attacks = sorted(
            self.plan.attacks, key=lambda a: (not isinstance(a, L0Attack), a.threat_model.radius)
        )
        judged = (self._subjects(shard, report) for shard in shards)
        if isinstance(first, L0Attack) and not others:
            # Its last searches of one shard share their batches with the first of the next.
            self._attack(first, (s for shard in judged for s in shard), {}, report)
            return
        families = Counter(attack.family for attack in attacks)
        for shard in judged:
            # Attacks that differ only in their budget run from the smallest up.
            fooled: dict[str, dict[int, Outcome]] = {f: {} for f, n in families.items() if n > 1}
            for attack in attacks:
                self._attack(attack, shard, fooled, report)

    def _subjects(self, shard: Shard, report: Report) -> list[Subject]:
        judged = subjects(self._access.clean_judge, self._access.breaker, shard)
        texts = list(map(str, self.plan.attacks))
        report(
            Progress([o for s in judged if isinstance(s, Unattacked) for o in s.outcomes(texts)])
        )
        return [subject for subject in judged if isinstance(subject, Subject)]

    def _attack(
        self,
        attack: Attack,
        subjects: Iterable[Subject],
        fooled: dict[str, dict[int, Outcome]],
        report: Report,
    ) -> None:
        text, smaller = str(attack), fooled.get(attack.family)

        def tasks() -> Iterator[Task]:
            for subject in subjects:
                index = subject.sample.index
                if text not in subject.done:
                    yield Task(
                        attack, subject, self._classes, self._seed, (smaller or {}).get(index)
                    )
                elif smaller is not None and (stored := subject.done[text]) and stored.examples:
                    smaller[index] = stored

        def note(ended: list[Search], under_way: float) -> None:
            searches.note_ended(ended)
            # A gradient's last bits depend on its batch. So that a resumed run has the same
            # batches, an Lp attack's outcomes are stored for a whole shard at a time.
            if isinstance(attack, L0Attack):
                hand_on(under_way / each)
            else:
                report(Progress([], len(searches.finished) + under_way / each))

        def hand_on(under_way: float) -> None:
            finished, searches.finished = searches.finished, []
            if smaller is not None:
                smaller.update({outcome.index: outcome for outcome in finished if outcome.examples})
            report(Progress(finished, under_way))

        searches, each = _Searches(tasks()), searches_per_image(attack, self._classes.count)
        run_attack(attack, self._access, searches, note)
        hand_on(0)


class _Searches(Iterator[Search]):
    """The searches that wait. It may run dry and fill again, as waves end."""

    def __init__(self, tasks: Iterator[Task]) -> None:
        self._tasks = tasks
        self._waiting: deque[Search] = deque()
        self._owners: dict[Search, Task] = {}
        self.finished: list[Outcome] = []

    def __next__(self) -> Search:
        while not self._waiting:
            self._advance(next(self._tasks))
        return self._waiting.popleft()

    def note_ended(self, ended: list[Search]) -> None:
        for search in ended:
            if (task := self._owners.pop(search)).note_end():
                self._advance(task)

    def _advance(self, task: Task) -> None:
        if not (wave := task.next_wave()):
            self.finished.append(task.outcome())
        self._waiting += wave
        self._owners |= dict.fromkeys(wave, task)
