"""Accuracy under attack: the worst case for each image, over all attacks, within each budget."""

import math
from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass
from typing import get_args

import numpy as np

from pixelaudit.analysis.rates import Rate
from pixelaudit.core.arrays import Floats, Ints
from pixelaudit.core.budget import Budget, Norm
from pixelaudit.store import RunReader

_ROUND_LENGTHS = [
    round(digits * 10.0**power, 4) for power in range(-3, 4) for digits in (1, 1.5, 2, 3, 5, 7)
]
# For each image that has had all attacks of this norm: its smallest example, and the largest budget
# that was searched. In a partial run, the fooled images alone would finish first.
_REACH = """
SELECT s.id, CASE WHEN s.prediction != s.label THEN 0 ELSE coalesce(smallest, 9e999) END, searched
FROM samples s JOIN (
    SELECT sample, max(CASE WHEN status != 'error' THEN coalesce(a.pixels, a.eps, 9e999) ELSE 0 END)
        AS searched
    FROM outcomes JOIN attacks a ON a.id = attack WHERE a.norm = ?1 GROUP BY sample
    HAVING count(*) = (SELECT count(*) FROM attacks WHERE norm = ?1)
) o ON o.sample = s.id
LEFT JOIN (SELECT sample, min({norm}) AS smallest FROM examples GROUP BY 1) e ON e.sample = s.id
"""


@dataclass(frozen=True)
class Reach:
    """How far each image was searched in one norm, and how little it took to fool it."""

    samples: Ints
    smallest: Floats
    searched: Floats

    @classmethod
    def of(cls, run: RunReader, norm: Norm) -> "Reach":
        rows = list(run.rows(_REACH.format(norm=norm), norm))
        samples, smallest, searched = np.array(rows, float).reshape(-1, 3).T
        return cls(samples.astype(np.int64), smallest, searched)

    def verdicts(self, limit: float) -> tuple[Ints, Ints]:
        """The images that are still right within `limit`, and those that are wrong.

        One whose search ended in an error says nothing about robustness: it is in neither.
        """
        is_wrong = self.smallest <= limit
        return self.samples[~is_wrong & (self.searched >= limit)], self.samples[is_wrong]

    def accuracy(self, limit: float) -> Rate:
        right, wrong = self.verdicts(limit)
        return Rate(len(right), len(right) + len(wrong))


def accuracy_curves(run: RunReader) -> dict[Budget, Rate]:
    """For each norm that an attack of the run works in, from its smallest budget up."""
    return {
        Budget(norm, limit): reach.accuracy(limit)
        for norm, reach in reaches(run).items()
        for limit in limits_of(run, norm, reach.smallest)
    }


def reaches(run: RunReader) -> dict[Norm, Reach]:
    used = {attack.norm for attack in run.attacks}
    return {norm: Reach.of(run, norm) for norm in get_args(Norm) if norm in used}


def is_among(budget: Budget, searched: Iterable[Budget]) -> bool:
    """An attack within a larger budget does not look for the examples of a smaller one."""
    return not {budget, Budget(budget.norm, None)}.isdisjoint(searched)


def was_searched(run: RunReader, budget: Budget) -> bool:
    return is_among(budget, (attack.budget for attack in run.attacks))


def limits_of(run: RunReader, norm: Norm, smallest: Floats) -> list[float]:
    """Those that were asked for; after a search for the smallest change, those that it found."""
    asked = [attack.budget.limit for attack in run.attacks if attack.norm == norm]
    limits = {limit for limit in asked if limit is not None}
    found = sorted({size for size in smallest.tolist() if 0 < size < math.inf})
    if None not in asked:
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
