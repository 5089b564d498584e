"""A ray search after RayS (Chen and Gu): L-inf and L2 from the model's answer alone."""

from typing import ClassVar

import torch
from torch import Tensor

from pixelaudit.attacks.base import Access, LpAttack, Shape
from pixelaudit.attacks.boundary import bisect, dithered, find_start, is_adversarial
from pixelaudit.attacks.lp.textures import Textures, live_rows, unit
from pixelaudit.core.threat import L2, in_range, per_image
from pixelaudit.oracle.batch import Batch
from pixelaudit.oracle.oracle import Oracle

_DEFAULT_QUERIES = 5000
_FIRST_BISECTIONS = 7
# A new direction must be adversarial at a radius that is shorter by a share, the cut. The cut
# adapts so that about one direction in eight is kept.
_FIRST_CUT, _LEAST_CUT, _MOST_CUT = 0.05, 1e-4, 0.2
_KEPT_SHARE, _ADAPTATION = 0.125, 0.15
# After a success it cuts again, each time by this much more, until that fails.
_ACCELERATION = 1.5
# In L2, the gain that a step can bring grows as its square: this is the cut for a step of one.
_CUT_PER_SQUARED_STEP = 0.4
# Where even the least cut is too much, the radius grows by this share for each failure.
_RETREAT = 1e-3


class RayS(LpAttack):
    """Keeps a ray that crosses the decision boundary, and turns it until it does so within `eps`.

    The paper inverts runs of values in a fixed order, and bisects after each success. This one
    turns the ray by Square's textures, and tests the turn and a shorter radius in one query.
    """

    name: ClassVar[str] = "rays"
    access: ClassVar[Access] = "labels"

    def default_queries(self, shape: Shape) -> int:
        return _DEFAULT_QUERIES

    def run(self, oracle: Oracle, batch: Batch) -> None:
        search = RaySearch(
            oracle, batch, self.norm == "l2", batch.threat_model.radius, oracle.query_cap
        )
        while oracle.active.any():
            search.step()


class RaySearch:
    """`direction` times `radius` is adversarial. It asks about no radius below `least_radius`.

    Where no start was found in `tries` queries, the radius is zero.
    """

    def __init__(
        self, oracle: Oracle, batch: Batch, is_l2: bool, least_radius: float, tries: int
    ) -> None:
        self._oracle, self._clean, self._is_l2 = oracle, batch.clean, is_l2
        self._least_radius, self._textures = least_radius, Textures(batch)
        self._thresholds = batch.random.uniform(*batch.images.shape[1:])
        self._deltas = torch.zeros_like(self._clean)
        self.direction, far = find_start(oracle, batch, tries)
        if is_l2:
            start = in_range(self.direction * per_image(far), self._clean)
            self.direction, far = unit(start), L2(None).size(start)
        rows = torch.arange(len(batch), device=far.device)

        def along(radius: Tensor) -> Tensor:
            return self._deltas_with(rows, self.direction, radius)

        self.radius = bisect(oracle, along, torch.zeros_like(far), far, _FIRST_BISECTIONS)
        self._cut = self._next_cut = torch.full_like(far, _FIRST_CUT)
        self._is_turning = torch.ones_like(oracle.active)

    def step(self) -> None:
        """One query for each active image."""
        if not len(live := live_rows(self._oracle)):
            return
        is_turning, current = self._is_turning, self.direction[live]
        direction = self._turned(live, current).where(per_image(is_turning[live]), current)
        radius = (self.radius * (1 - self._next_cut)).clamp_min(self._least_radius)
        is_kept = is_adversarial(self._oracle, self._deltas_with(live, direction, radius[live]))

        turned = live[is_turning[live]]
        self._textures.learn(turned, is_kept[turned].float())
        self.direction[live] = direction.where(per_image(is_kept[live]), current)
        # A model with noise may once have been wrong at a radius where it seldom is.
        is_stuck = is_turning & (self._cut <= _LEAST_CUT)
        self.radius = radius.where(is_kept, self.radius * (1 + _RETREAT * is_stuck))
        adaptation = (_ADAPTATION * (is_kept.float() - _KEPT_SHARE) * is_turning).exp()
        self._cut = (self._cut * adaptation).clamp(_LEAST_CUT, _MOST_CUT)
        faster = (self._next_cut * _ACCELERATION).clamp_max(_MOST_CUT)
        self._next_cut, self._is_turning = faster.where(is_kept, self._cut), ~is_kept

    def _turned(self, live: Tensor, direction: Tensor) -> Tensor:
        texture = self._textures.draw(live)
        if not self._is_l2:
            return texture.painted_on(direction)
        return texture.added_to(direction, (self._cut[live] / _CUT_PER_SQUARED_STEP).sqrt())

    def _deltas_with(self, rows: Tensor, direction: Tensor, radius: Tensor) -> Tensor:
        """The batch's perturbations, with new ones for these rows, in whole grey levels."""
        exact, clean = (
            direction * per_image(radius.clamp_min(self._least_radius)),
            self._clean[rows],
        )
        if self._is_l2:
            delta = L2(None).quantise(exact, clean)
        else:
            delta = in_range(dithered(exact, self._thresholds[rows]), clean)
        return self._deltas.index_copy_(0, rows, delta)
