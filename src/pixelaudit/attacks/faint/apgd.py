"""Auto-PGD (Croce and Hein): projected descent that sets its own step."""

import math
from typing import ClassVar

from pydantic import Field

from pixelaudit.attacks.base import Shape
from pixelaudit.attacks.faint.base import BoundedAttack, Steps
from pixelaudit.attacks.faint.rows import Look, Looks, Rows

_INERTIA = 0.25
_ENOUGH_GAINS = 0.75


class APGD(BoundedAttack):
    """One descent on cross-entropy, and then one towards each of the `rivals` nearest classes.

    A targeted attack has only the first.
    """

    name: ClassVar[str] = "apgd"

    steps: Steps = 30
    rivals: int = Field(default=2, ge=0, le=1000)

    def default_queries(self, shape: Shape) -> int:
        return (self.steps + 1) * (1 + (self.rivals if self.target is None else 0))

    def descend(self, rows: Rows) -> Looks:
        yield from self._descent(rows)
        for place in range(min(self.rivals, rows.nearest.shape[1]) if self.target is None else 0):
            rows.aim_at(place)
            yield from self._descent(rows)
        if self.stops_at_success:  # low precision may have hidden a narrow success
            yield Look(self.whole(rows.best, rows), last=True)

    def _descent(self, rows: Rows) -> Looks:
        norm, radius = self.geometry, self.radius
        rows.change = rows.before = norm.random(radius, rows)
        yield Look(self.whole(rows.change, rows))
        rows.step, rows.just_halved = rows.each(2 * radius), rows.each(1).bool()
        rows.best, rows.best_gradient, rows.lowest = rows.change, rows.gradient, rows.loss
        inertia = 0.0
        for length in _stretches(self.steps):
            rows.gains, rows.lowest_before = rows.each(0), rows.lowest
            for _ in range(length):
                aim = rows.change - norm.steepest(rows.gradient) * rows.step
                pull = (norm.project(aim, radius, rows) - rows.change) * (1 - inertia)
                moved = rows.change + pull + (rows.change - rows.before) * inertia
                rows.before, rows.change = rows.change, norm.project(moved, radius, rows)
                rows.last_loss, inertia = rows.loss, _INERTIA
                yield Look(self.whole(rows.change, rows))
                rows.gains += rows.loss < rows.last_loss
                is_best = rows.loss < rows.lowest
                rows.best = rows.change.where(is_best, rows.best)
                rows.best_gradient = rows.gradient.where(is_best, rows.best_gradient)
                rows.lowest = rows.loss.where(is_best, rows.lowest)
            # A row that wavers, or has stalled, goes back to its best point with half the step.
            stalled = ~rows.just_halved & (rows.lowest >= rows.lowest_before)
            rows.just_halved = halve = stalled | (rows.gains <= _ENOUGH_GAINS * length)
            rows.step = (rows.step / 2).where(halve, rows.step)
            rows.change = rows.best.where(halve, rows.change)
            rows.gradient = rows.best_gradient.where(halve, rows.gradient)


def _stretches(steps: int) -> list[int]:
    """The steps between checks: 22% of all at first, then 3% fewer each time, down to 6%."""
    lengths: list[int] = []
    percent = 22
    while steps_left := steps - sum(lengths):
        lengths.append(min(max(math.floor(steps * percent / 100), 1), steps_left))
        percent = max(percent - 3, 6)
    return lengths
