"""Which classes fall, to what, after how many queries, and at which pixels."""

from collections import Counter
from contextlib import suppress

import numpy as np

from pixelaudit.core.arrays import Floats, Ints
from pixelaudit.core.errors import InputError
from pixelaudit.core.threat import ThreatModel
from pixelaudit.metrics.rates import Rate
from pixelaudit.store import RunReader

_MOST_EXAMPLES, _MOST_VALUES = 2000, 30_000_000
_WEAKNESS = """
SELECT label, count(*), total(id IN (SELECT sample FROM examples WHERE {norm} <= ?))
FROM samples WHERE prediction = label AND id IN (
    SELECT sample FROM outcomes JOIN attacks a ON a.id = attack
    WHERE a.norm = '{norm}' AND status != 'error'
) GROUP BY label
"""
_PAIRS = """
SELECT label, e.prediction, count(DISTINCT sample) FROM examples e JOIN samples ON id = sample
WHERE {norm} <= ? GROUP BY 1, 2
"""
_COSTS = """
SELECT o.queries + gradients FROM outcomes o JOIN attacks a ON a.id = attack
WHERE text = ? AND status = 'fooled' ORDER BY 1
"""
_FEWEST_PIXELS = """
SELECT clean_path, path, min(e.pixels) FROM examples e JOIN attacks a ON a.id = attack
WHERE a.norm = 'pixels' GROUP BY sample
"""


def class_weakness(run: RunReader, budget: ThreatModel) -> dict[int, Rate]:
    """For each class, the share of its right images that were fooled within the budget."""
    rows = run.rows(_WEAKNESS.format(norm=budget.norm), budget.limit)
    return {label: Rate(int(fooled), count) for label, count, fooled in rows}


def class_pairs(run: RunReader, budget: ThreatModel) -> Counter[tuple[int, int]]:
    """How many images of each class were taken for each other, within the budget."""
    rows = run.rows(_PAIRS.format(norm=budget.norm), budget.limit)
    return Counter({(label, other): count for label, other, count in rows})


def costs_of_success(run: RunReader, attack: str) -> Ints:
    """Each fooled image's queries and gradient passes together, in rising order."""
    return np.array([cost for (cost,) in run.rows(_COSTS, attack)], np.int64)


def winning_pixels(run: RunReader) -> tuple[Floats, int]:
    """Where the examples with the fewest pixels changed theirs, and how many were looked at.

    Each image adds one in all. A large run is sampled at equal steps.
    """
    height, width, channels = run.info.size
    rows, places = list(run.rows(_FEWEST_PIXELS)), np.zeros((height, width))
    most = min(_MOST_EXAMPLES, _MOST_VALUES // (height * width * channels) + 1)
    count = 0
    for clean, changed, pixels in rows[:: len(rows) // most + 1]:
        with suppress(InputError):  # a picture was deleted
            places += (run.picture(clean) != run.picture(changed)).any(axis=2) / pixels
            count += 1
    return places, count
