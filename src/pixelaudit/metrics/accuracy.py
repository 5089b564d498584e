"""Robust accuracy: the worst case for each image, over all attacks, within each budget."""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeAlias, get_args

import numpy as np

from pixelaudit.core.arrays import Floats, Ints
from pixelaudit.core.threat import Norm, ThreatModel, threat_model
from pixelaudit.metrics.rates import Rate
from pixelaudit.store import AttackRecord, RunReader

Target: TypeAlias = int | str | None  # a class, "random", or None for any wrong answer

_ROUND_LENGTHS = [
    round(digits * 10.0**power, 4) for power in range(-3, 4) for digits in (1, 1.5, 2, 3, 5, 7)
]
# For each image that has had all of these attacks: its smallest example, and the largest budget
# that was searched. In a partial run, the fooled images alone would finish first.
_REACH = """
SELECT s.id, CASE WHEN s.prediction != s.label THEN 0 ELSE coalesce(smallest, 9e999) END, searched
FROM samples s JOIN (
    SELECT sample, max(CASE WHEN status != 'error' THEN coalesce(a.pixels, a.eps, 9e999) ELSE 0 END)
        AS searched
    FROM outcomes JOIN attacks a ON a.id = attack WHERE a.id IN ({attacks}) GROUP BY sample
    HAVING count(*) = {count}
) o ON o.sample = s.id
LEFT JOIN (SELECT sample, min({norm}) AS smallest FROM examples WHERE {counted} GROUP BY 1) e
    ON e.sample = s.id
WHERE ?1 IS NULL OR s.label IS NOT ?1
"""
_ON_TARGET = "(sample, prediction) IN (SELECT sample, target FROM outcomes WHERE attack IN ({}))"
_TARGET = "SELECT target FROM outcomes WHERE attack = ? AND target IS NOT NULL LIMIT 1"


@dataclass(frozen=True)
class Reach:
    """How far each image was searched in one norm, and how little it took to fool it.

    With a target, only the images of other classes are here, and only the target fools them.
    """

    budgets: list[ThreatModel]  # of the attacks
    samples: Ints
    smallest: Floats
    searched: Floats
    limits: list[float]  # at which the accuracy is given

    def verdicts(self, limit: float) -> tuple[Ints, Ints]:
        """The images that are still right within `limit`, and those that are wrong.

        One whose search ended in an error says nothing about robustness: it is in neither.
        """
        is_wrong = self.smallest <= limit
        return self.samples[~is_wrong & (self.searched >= limit)], self.samples[is_wrong]

    def accuracy(self, limit: float) -> Rate:
        right, wrong = self.verdicts(limit)
        return Rate(len(right), len(right) + len(wrong))


def reaches(run: RunReader) -> dict[tuple[Target, Norm], Reach]:
    """For each target and norm that an attack of the run works in, the untargeted ones first."""
    groups: dict[Target, dict[int, AttackRecord]] = defaultdict(dict, {None: {}})
    for number, attack in enumerate(run.attacks, start=1):
        groups[_target_of(run, number, attack)][number] = attack
    return {
        (target, norm): _reach(run, norm, target, own)
        for target, attacks in groups.items()
        for norm in get_args(Norm)
        if (own := {number: a for number, a in attacks.items() if a.norm == norm})
    }


def accuracy_curves(run: RunReader) -> dict[Target, dict[ThreatModel, Rate]]:
    """For each norm, from its smallest budget up."""
    curves: dict[Target, dict[ThreatModel, Rate]] = {None: {}}
    for (target, norm), reach in reaches(run).items():
        curve = {threat_model(norm, limit): reach.accuracy(limit) for limit in reach.limits}
        curves.setdefault(target, {}).update(curve)
    return curves


def is_among(budget: ThreatModel, searched: Iterable[ThreatModel]) -> bool:
    """An attack within a larger budget does not look for the examples of a smaller one."""
    return not {budget, threat_model(budget.norm, None)}.isdisjoint(searched)


def target_name(run: RunReader, target: Target) -> str:
    return run.info.class_name(target) if isinstance(target, int) else str(target)


def change_in_words(budget: ThreatModel, target: str | None) -> str:
    if target is None:
        return str(budget)
    return f"{budget}, targeted at {'a random class' if target == 'random' else target}"


def _target_of(run: RunReader, number: int, attack: AttackRecord) -> Target:
    """`target=all` tries every wrong class, so it is as thorough as no target."""
    if attack.target in (None, "all"):
        return None
    if attack.target == "random":
        return "random"
    return next((target for (target,) in run.rows(_TARGET, number)), attack.target)


def _reach(run: RunReader, norm: Norm, target: Target, attacks: dict[int, AttackRecord]) -> Reach:
    numbers = ", ".join(map(str, attacks))
    counted = "1" if target is None else _ON_TARGET.format(numbers)
    query = _REACH.format(attacks=numbers, count=len(attacks), norm=norm, counted=counted)
    rows = list(run.rows(query, target if isinstance(target, int) else None))
    samples, smallest, searched = np.array(rows, float).reshape(-1, 3).T
    budgets = [attack.threat_model for attack in attacks.values()]
    limits = _limits(run, norm, budgets, smallest)
    return Reach(budgets, samples.astype(np.int64), smallest, searched, limits)


def _limits(
    run: RunReader, norm: Norm, budgets: list[ThreatModel], smallest: Floats
) -> list[float]:
    """Those that were asked for; after a search for the smallest change, those that it found."""
    limits = {budget.limit for budget in budgets if budget.limit is not None}
    found = sorted({size for size in smallest.tolist() if 0 < size < math.inf})
    if threat_model(norm, None) not in budgets:
        return sorted(limits)
    if norm == "pixels":
        return sorted(limits | {1, *map(int, found)})
    if norm == "linf":
        # Larger examples, such as a pixel attack's, would only stretch the curve.
        [(largest,)] = run.rows(
            "SELECT max(linf) FROM examples JOIN attacks a ON a.id = attack WHERE a.norm = 'linf'"
        )
        return sorted(limits | {1 / 255, *(size for size in found if size <= (largest or 0))})
    first, last = (bisect_left(_ROUND_LENGTHS, (found or [0.5])[end]) for end in (0, -1))
    return sorted(limits | set(_ROUND_LENGTHS[first : last + 1]))
