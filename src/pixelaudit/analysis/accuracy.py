"""Accuracy under attack: the worst case for each image, over all attacks, within each budget."""

import math
from bisect import bisect_left

import numpy as np

from pixelaudit.analysis.rates import Rate
from pixelaudit.core.arrays import Floats
from pixelaudit.core.budget import Budget, Norm
from pixelaudit.store import RunReader

_ROUND_LENGTHS = [
    round(digits * 10.0**power, 4) for power in range(-3, 4) for digits in (1, 1.5, 2, 3, 5, 7)
]
# For each image: its smallest example, and the largest budget of this norm that was searched.
_REACH = """
SELECT CASE WHEN s.prediction != s.label THEN 0 ELSE coalesce(e.smallest, 9e999) END, o.searched
FROM samples s JOIN (
    SELECT sample, max(CASE WHEN status != 'error' THEN coalesce(a.pixels, a.eps, 9e999) ELSE 0 END)
        AS searched
    FROM outcomes JOIN attacks a ON a.id = attack WHERE a.norm = ? GROUP BY sample
) o ON o.sample = s.id
LEFT JOIN (SELECT sample, min({norm}) AS smallest FROM examples GROUP BY 1) e ON e.sample = s.id
"""


def accuracy_curves(run: RunReader) -> dict[Budget, Rate]:
    """For each norm that an attack of the run works in, from its smallest budget up."""
    used = {attack.norm for attack in run.attacks}
    norms: tuple[Norm, ...] = ("pixels", "linf", "l2")
    return {b: rate for norm in norms if norm in used for b, rate in _curve(run, norm).items()}


def _curve(run: RunReader, norm: Norm) -> dict[Budget, Rate]:
    rows = list(run.rows(_REACH.format(norm=norm), norm))
    smallest, searched = np.array(rows, float).reshape(-1, 2).T
    curve = {}
    for limit in _limits(run, norm, smallest):
        # An image whose search ended in an error says nothing about robustness: it is left out.
        right = int(((smallest > limit) & (searched >= limit)).sum())
        curve[Budget(norm, limit)] = Rate(right, right + int((smallest <= limit).sum()))
    return curve


def _limits(run: RunReader, norm: Norm, smallest: Floats) -> list[float]:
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
