"""One image's way through a family of attacks: each budget in turn, and each of its stages."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from pixelaudit.attacks.base import Attack, ModelTraits, Round, Stage
from pixelaudit.core.arrays import Ints
from pixelaudit.core.classes import Classes
from pixelaudit.core.outcome import Example, Outcome, StopReason
from pixelaudit.core.threat import L0
from pixelaudit.engine.subjects import Item
from pixelaudit.engine.task import Task
from pixelaudit.oracle.search import Subject

# A spot check has outdone the first round if it takes so many times as much of the clean margin,
# and this share more.
_OUTDOING, _AT_LEAST = 1.3, 0.02


class Step(NamedTuple):
    attack: Attack
    stage: Stage


def families(attacks: Iterable[Attack]) -> list[list[Attack]]:
    """The attacks on pixels first, and each family from its smallest budget up."""
    groups = defaultdict(list)
    for attack in sorted(attacks, key=lambda attack: attack.threat_model.radius):
        groups[attack.family].append(attack)
    return sorted(groups.values(), key=lambda group: not isinstance(group[0].threat_model, L0))


def steps_of(
    family: Sequence[Attack], model: ModelTraits, round: Round, better: Collection[str] = ()
) -> list[Step]:
    """`better` names the searches that outdid the first round."""
    return [
        Step(attack, stage)
        for attack in (reversed(family) if family[0].escalates else family)
        for stage in attack.stages(model)
        if stage.round == round and stage.if_outdone_by in ("", *better)
        # A position in one search of a photo means nothing in another.
        if not (attack.file and stage.when == "hinted")
    ]


class Escalation:
    """`place` is the step that it is at. Past the last, its outcomes are ready, all at once."""

    def __init__(
        self, family: Sequence[Attack], steps: Sequence[Step], item: Item, subject: Subject,
        classes: Classes, seed: int,
    ) -> None:  # fmt: skip
        self._steps, self._revisit = steps, item.revisit
        self._earlier = item.revisit.earlier if item.revisit else {}
        self._stored = {a: outcome for a in family if (outcome := item.done.get(str(a)))}
        self._tasks = {
            attack: Task(attack, subject, classes, seed, self._earlier.get(str(attack)))
            for attack in family
            if str(attack) not in item.done
        }
        self.digest, self.place = subject.sample.digest or "", -1
        self.move_on()

    @property
    def task(self) -> Task:
        return self._tasks[self._steps[self.place].attack]

    @property
    def is_finished(self) -> bool:
        return self.place == len(self._steps)

    def move_on(self) -> None:
        """To the next step that is due."""
        self._share_examples()
        self.place += 1
        while not self.is_finished and not self._begin(*self._steps[self.place]):
            self.place += 1

    def outcomes(self) -> list[Outcome]:
        return [task.outcome(self._details(task)) for task in self._tasks.values()]

    def _begin(self, attack: Attack, stage: Stage) -> bool:
        task = self._tasks.get(attack)
        if task is None or not task.is_open:
            return False
        larger = (t for a, t in self._tasks.items() if _is_smaller(attack, a))
        # An Lp attack's later rounds doubt the first, and so its word on smaller budgets too.
        is_trusted = self._revisit is None or isinstance(attack.threat_model, L0)
        if attack.escalates and is_trusted and not task.searches:
            task.is_covered = any(other.has_resisted for other in larger)
        hints = self._hints(attack) if stage.when == "hinted" else None
        is_due = {"always": True, "hinted": hints is not None, "blind": task.was_blind}[stage.when]
        is_near = stage.near is None or task.margin_left < stage.near
        if is_due and is_near and not task.is_covered:
            task.begin(stage.attack, hints)
            return True
        return False

    def _hints(self, attack: Attack) -> Ints | None:
        """The pixels of a larger budget's sparsest example; in a later round, the run's."""
        if self._revisit is not None:
            return self._revisit.assignments[attack.family].hints
        if not (found := [example for _, examples, _ in self._found() for example in examples]):
            return None
        sparsest = min(found, key=lambda example: example.size.pixels)
        width = sparsest.image.shape[1]
        return np.array([(c.row * width + c.column, *c.after) for c in sparsest.changes])

    def _found(self) -> list[tuple[Attack, list[Example], float | None]]:
        """Each budget's examples, and how far its best candidate went."""
        stored = [(a, list(o.examples), o.margin) for a, o in self._stored.items()]
        return stored + [
            (attack, list(task.examples.values()), min(s.margin for s in task.searches))
            for attack, task in self._tasks.items()
            if task.found_by
        ]

    def _share_examples(self) -> None:
        for source, examples, margin in self._found():
            for attack, task in self._tasks.items():
                is_smaller = _is_smaller(source, attack)
                reason = StopReason.SMALLER_BUDGET if is_smaller else StopReason.LARGER_BUDGET
                task.borrow(examples, reason, margin)

    def _details(self, task: Task) -> dict[str, Any]:
        """What the later rounds need to know. `engine/later_rounds.py` reads it."""
        details: dict[str, Any] = {}
        if task.found_by not in ("", task.attack.name):
            details["stage"] = task.found_by
        if not task.attack.escalates:
            return details
        if self._revisit is None:
            # One that was spared is as far from fooled as the budget that it resisted.
            searched = [task] if task.searches else self._tasks.values()
            left = min((t.margin_left for t in searched if not t.examples), default=np.inf)
            return details | ({"margin_left": left} if left < np.inf and not task.examples else {})
        round, earlier = self._revisit.round, self._earlier[str(task.attack)]
        first = {"first_round": [earlier.queries, earlier.gradients]}
        details = first | dict(earlier.details) | details
        if round == Round.SPOT_CHECK and not isinstance(task.attack.threat_model, L0):
            details["outdone_by"] = _outdoers(task, earlier.details.get("margin_left", 0))
        lesson = self._revisit.assignments[task.attack.family].lesson
        lessons = details.get("lessons", {}) | {round.name: lesson}
        return details | {"round": int(round), "images": self._revisit.images, "lessons": lessons}


def _outdoers(task: Task, margin_left: float) -> list[str]:
    """More gradient steps may finish a near miss on any model, which is no reason for doubt."""
    to_beat = 1 - _OUTDOING * (1 - margin_left) - _AT_LEAST
    return [
        name
        for name, searches in task.by_stage.items()
        if any(
            max(search.margin_left, 0) < to_beat or (search.examples and not search.gradients)
            for search in searches
        )
    ]


def _is_smaller(one: Attack, other: Attack) -> bool:
    return one.threat_model.radius < other.threat_model.radius
