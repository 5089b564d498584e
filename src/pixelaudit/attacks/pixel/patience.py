"""Decides when an image is too far from being fooled to be worth more queries."""

import numpy as np

from pixelaudit.attacks.base import Task
from pixelaudit.core.arrays import Floats

# After n queries for one pixel of a 32x32 image, the best gain still to be found is nearly
# always under 1 + _HOPE / n times the best so far.
_HOPE = 170
_LEAST_EFFORT = 70
USUAL_QUERIES = 1000


class Patience:
    def __init__(self, task: Task, queries: int, noise: float) -> None:
        self._task, self._queries, self._noise = task, queries, noise
        self._start = float(task.goal.margin(task.logits))
        self._seen = self._silent = 0
        self.renew()

    def renew(self) -> None:
        self._closest, self._effort = self._start, 0.0

    def observe(self, margins: Floats, gains: Floats, effort: float = 1) -> None:
        self._closest = min(self._closest, float(margins.min()))
        self._effort += effort * len(margins)
        self._seen += len(margins)
        self._silent += int((np.abs(gains) <= self._noise).sum())

    def has_run_out(self, pixels: int) -> bool:
        task = self._task
        corners = task.positions * 2**task.channels
        if self._effort < _LEAST_EFFORT or self._effort < 1.25 * corners * (
            corners <= self._queries
        ):
            return False
        if self._silent > self._seen / 2:
            return False  # most pixels do nothing, which says nothing of the few that might
        effort = self._effort * min(1, USUAL_QUERIES / self._queries)
        effort /= pixels**0.75 * max(1, task.positions / 1024) ** 0.75
        return bool((self._start - self._closest) * (1 + _HOPE / effort) < self._start)
