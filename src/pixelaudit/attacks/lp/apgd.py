"""Auto-PGD (Croce and Hein): projected descent that sets its own step."""

import math
from collections.abc import Callable
from functools import partial
from typing import ClassVar

import torch
from pydantic import Field
from torch import Tensor

from pixelaudit.attacks.base import LpAttack, Shape, Steps
from pixelaudit.attacks.lp.pgd import random_start
from pixelaudit.core.threat import per_image
from pixelaudit.oracle.batch import Batch
from pixelaudit.oracle.oracle import Oracle

_MOMENTUM = 0.25
_ENOUGH_GAINS = 0.75


class APGD(LpAttack):
    """One descent on cross-entropy, and then one towards each of the `rivals` nearest classes.

    A targeted attack has only the first.
    """

    name: ClassVar[str] = "apgd"

    steps: Steps = 30
    rivals: int = Field(default=2, ge=0, le=1000)

    def default_queries(self, shape: Shape) -> int:
        return (self.steps + 1) * (1 + (self.rivals if self.target is None else 0))

    def run(self, oracle: Oracle, batch: Batch) -> None:
        best = self._descend(oracle, batch, batch.criterion.log_odds)
        for rivals in batch.nearest_rivals().T[: self.rivals if self.target is None else 0]:
            best = self._descend(oracle, batch, partial(batch.criterion.log_odds, rivals=rivals))
        if self.stops_at_success:  # low precision may have hidden a narrow success
            oracle.submit(best)

    def _descend(self, oracle: Oracle, batch: Batch, loss_of: Callable[[Tensor], Tensor]) -> Tensor:
        """Returns each image's perturbation of the lowest loss."""
        clean, threat = batch.clean, batch.threat_model
        deltas = random_start(threat, clean, batch.random)
        rows = torch.arange(len(clean), device=clean.device)

        def evaluate(delta: Tensor) -> tuple[Tensor, Tensor]:
            found = oracle.value_and_grad(deltas.index_copy_(0, rows, delta), loss_of)
            return found.loss[rows], found.gradient.index_select(0, rows)

        delta = previous = best = deltas.clone()
        loss, gradient = evaluate(delta)
        lowest, best_gradient, momentum = loss, gradient, 0.0
        step_size = clean.new_full((len(clean),), 2 * threat.radius)
        was_halved = torch.ones_like(oracle.active)
        for length in _checkpoint_gaps(self.steps):
            # Most images are fooled early, and on a small model their arithmetic is not free.
            kept = oracle.active[rows].nonzero()[:, 0]
            rows, clean, delta, previous = rows[kept], clean[kept], delta[kept], previous[kept]
            best, gradient, best_gradient = best[kept], gradient[kept], best_gradient[kept]
            loss, lowest = loss[kept], lowest[kept]
            step_size, was_halved = step_size[kept], was_halved[kept]
            gains, lowest_before = torch.zeros_like(step_size), lowest
            for _ in range(length):
                aim = threat.project(
                    delta - threat.steepest(gradient) * per_image(step_size), clean
                )
                moved = delta + (aim - delta) * (1 - momentum) + (delta - previous) * momentum
                previous, delta = delta, threat.project(moved, clean)
                last_loss, momentum = loss, _MOMENTUM
                loss, gradient = evaluate(delta)
                gains += loss < last_loss
                best = delta.where(per_image(loss < lowest), best)
                best_gradient = gradient.where(per_image(loss < lowest), best_gradient)
                lowest = lowest.minimum(loss)
            # An image that wavers, or has stalled, goes back to its best point with half the step.
            has_stalled = ~was_halved & (lowest >= lowest_before)
            was_halved = has_stalled | (gains <= _ENOUGH_GAINS * length)
            step_size = (step_size / 2).where(was_halved, step_size)
            delta = best.where(per_image(was_halved), delta)
            gradient = best_gradient.where(per_image(was_halved), gradient)
        return deltas.index_copy_(0, rows, best)


def _checkpoint_gaps(steps: int) -> list[int]:
    """The steps between checks: 22% of all at first, then 3% fewer each time, down to 6%."""
    lengths: list[int] = []
    percent = 22
    while steps_left := steps - sum(lengths):
        lengths.append(min(max(math.floor(steps * percent / 100), 1), steps_left))
        percent = max(percent - 3, 6)
    return lengths
