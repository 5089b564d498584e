"""Auto-PGD (Croce and Hein): projected descent that sets its own step."""

import math
from collections.abc import Callable
from functools import partial
from typing import ClassVar, NamedTuple

import torch
from pydantic import Field
from torch import Tensor

from pixelaudit.attacks.base import LpAttack, Shape, Steps
from pixelaudit.attacks.lp.pgd import random_start
from pixelaudit.core.threat import ThreatModel, per_image, threat_model_for_eps, total
from pixelaudit.oracle.batch import Batch
from pixelaudit.oracle.oracle import Oracle

Loss = Callable[[Tensor], Tensor]

_MOMENTUM = 0.25
_ENOUGH_GAINS = 0.75
PROBING_STEPS = 5
# Each smaller radius is a quarter of the last. On a smooth loss it gains about a quarter as much,
# so one that gains more than the second share shows that the larger steps overshot.
_SHRINK, _OVERSHOT, _SMALLER_RADII = 4, 0.4, 3


class Descent(NamedTuple):
    """An image that took no part has an infinite loss and margin."""

    delta: Tensor  # of the lowest loss
    loss: Tensor
    margin: Tensor  # the closest on the way
    linear_gain: Tensor  # by how much the loss would fall, if it were as straight as at the start


class APGD(LpAttack):
    """One descent on cross-entropy, and then one towards each of the `rivals` nearest classes.

    A targeted attack has only the first. Where steps of this size overshoot, smaller radii follow.
    """

    name: ClassVar[str] = "apgd"

    steps: Steps = 30
    rivals: int = Field(default=2, ge=0, le=1000)

    def default_queries(self, shape: Shape) -> int:
        descents = 1 + (self.rivals if self.target is None else 0)
        radii = len(smaller_threats(self.threat_model))
        return (self.steps + 1) * descents + (PROBING_STEPS + 2 * self.steps + 3) * radii

    def run(self, oracle: Oracle, batch: Batch) -> None:
        criterion, closest = batch.criterion, batch.criterion.margin(batch.logits)
        nearest = batch.nearest_rivals().T[: self.rivals if self.target is None else 0]
        for rivals in (None, *nearest):
            start = random_start(batch.threat_model, batch.clean, batch.random)
            loss_of = partial(criterion.log_odds, rivals=rivals)
            best = descend(oracle, batch, loss_of, self.steps, oracle.active, start)
            closest = closest.minimum(best.margin)
        at_smaller_radii(oracle, batch, closest, self.steps)
        if self.stops_at_success:  # low precision may have hidden a narrow success
            oracle.submit(best.delta)


def smaller_threats(threat: ThreatModel) -> list[ThreatModel]:
    """Down to one grey level."""
    radii = (threat.radius / _SHRINK**times for times in range(1, _SMALLER_RADII + 1))
    return [threat_model_for_eps(threat.norm, max(r, 1) / 255) for r in radii if r * _SHRINK > 1]


def at_smaller_radii(oracle: Oracle, batch: Batch, closest: Tensor, steps: int) -> None:
    """So that a larger budget is never a weaker attack. `closest` is the best margin so far.

    Behind a global maximum, for one, a large step raises more new peaks than it lowers.
    """
    loss_of, clean = batch.criterion.log_odds, batch.criterion.margin(batch.logits)
    rows = oracle.active & (closest >= 0)
    for threat in smaller_threats(batch.threat_model):
        probe = descend(oracle, batch, loss_of, PROBING_STEPS, rows, threat=threat)
        has_overshot = clean - probe.margin >= _OVERSHOT * (clean - closest)
        rows = rows & (has_overshot | (probe.linear_gain > clean))
        best = descend(oracle, batch, loss_of, steps, rows, probe.delta, threat)
        # Its small steps go on within the whole budget.
        descend(oracle, batch, loss_of, steps, rows, best.delta, step=threat.radius)


def descend(
    oracle: Oracle, batch: Batch, loss_of: Loss, steps: int, wanted: Tensor,
    start: Tensor | None = None, threat: ThreatModel | None = None, step: float | None = None,
) -> Descent:  # fmt: skip
    """For a mask of images. It starts from the clean ones, and a step of twice the radius."""
    clean, threat = batch.clean, threat or batch.threat_model
    deltas = torch.zeros_like(clean) if start is None else start.clone()
    losses, margins = batch.logits.new_full((2, len(batch)), math.inf)
    linear_gains = torch.zeros_like(losses)
    if not len(rows := (wanted & oracle.active).nonzero()[:, 0]):
        return Descent(deltas, losses, margins, linear_gains)
    asked = deltas.clone()

    def evaluate(delta: Tensor) -> tuple[Tensor, Tensor]:
        found = oracle.value_and_grad(asked.index_copy_(0, rows, delta), loss_of, wanted)
        torch.minimum(margins, found.margin, out=margins)
        return found.loss[rows], found.gradient.index_select(0, rows)

    clean, delta = clean[rows], deltas[rows]
    loss, gradient = evaluate(delta)
    linear_gains[rows] = (total(threat.steepest(gradient) * gradient) * threat.radius).to(losses)
    previous, best, lowest, best_gradient, momentum = delta, delta, loss, gradient, 0.0
    step_size = clean.new_full((len(rows),), step or 2 * threat.radius)
    was_halved = torch.ones_like(rows, dtype=torch.bool)
    for length in _checkpoint_gaps(steps):
        # Most images are fooled early, and on a small model their arithmetic is not free.
        if not len(kept := oracle.active[rows].nonzero()[:, 0]):
            break
        if len(kept) < len(rows):
            rows, clean, delta, previous = rows[kept], clean[kept], delta[kept], previous[kept]
            best, gradient, best_gradient = best[kept], gradient[kept], best_gradient[kept]
            loss, lowest = loss[kept], lowest[kept]
            step_size, was_halved = step_size[kept], was_halved[kept]
        gains, lowest_before = torch.zeros_like(step_size), lowest
        for _ in range(length):
            aim = threat.project(delta - threat.steepest(gradient) * per_image(step_size), clean)
            moved = delta + (aim - delta) * (1 - momentum) + (delta - previous) * momentum
            previous, delta = delta, threat.project(moved, clean)
            last_loss, momentum = loss, _MOMENTUM
            loss, gradient = evaluate(delta)
            gains += loss < last_loss
            best = delta.where(per_image(loss < lowest), best)
            best_gradient = gradient.where(per_image(loss < lowest), best_gradient)
            lowest = lowest.minimum(loss)
        deltas[rows], losses[rows] = best, lowest
        # An image that wavers, or has stalled, goes back to its best point with half the step.
        has_stalled = ~was_halved & (lowest >= lowest_before)
        was_halved = has_stalled | (gains <= _ENOUGH_GAINS * length)
        step_size = (step_size / 2).where(was_halved, step_size)
        delta = best.where(per_image(was_halved), delta)
        gradient = best_gradient.where(per_image(was_halved), gradient)
    return Descent(deltas, losses, margins, linear_gains)


def _checkpoint_gaps(steps: int) -> list[int]:
    """The steps between checks: 22% of all at first, then 3% fewer each time, down to 6%."""
    lengths: list[int] = []
    percent = 22
    while steps_left := steps - sum(lengths):
        lengths.append(min(max(math.floor(steps * percent / 100), 1), steps_left))
        percent = max(percent - 3, 6)
    return lengths
