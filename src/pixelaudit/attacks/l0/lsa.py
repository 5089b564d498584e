"""Local search (Narodytska and Kasiviswanathan), the one-pixel paper's rival."""

from typing import ClassVar

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from pixelaudit.attacks.base import L0Attack, Shape
from pixelaudit.attacks.l0.sweep import marked_positions, set_pixels, sweep
from pixelaudit.core.outcome import StopReason
from pixelaudit.oracle.batch import Batch
from pixelaudit.oracle.edits import colours_at
from pixelaudit.oracle.oracle import Oracle


class LocalSearch(L0Attack):
    """Each round probes some positions with an extreme value, changes the `per_round` that hurt
    most, and moves on to the squares around them. `pixels` is 750 by default: all that 150
    rounds can change."""

    name: ClassVar[str] = "lsa"

    pixels: int = Field(default=750, ge=1)
    rounds: int = Field(default=150, ge=1)
    per_round: int = Field(default=5, ge=1)
    radius: int = Field(default=5, ge=0)
    factor: float = Field(default=1.5, gt=0, le=2)

    def default_queries(self, shape: Shape) -> int:
        area = shape[0] * shape[1]
        squares = min(area, self.per_round * (2 * self.radius + 1) ** 2)
        return _first_probes(area) + (self.rounds - 1) * squares + self.rounds

    @property
    def edits_one_pixel(self) -> bool:
        return True

    def run(self, oracle: Oracle, batch: Batch) -> None:
        base, (count, height, width, _) = batch.images.clone(), batch.images.shape
        is_changed = base.new_zeros(count, height * width, dtype=torch.bool)
        first = batch.random.uniform(height * width).topk(_first_probes(height * width)).indices
        is_probed = is_changed.scatter(1, first, True)
        for _ in range(self.rounds):
            room = self.pixels - is_changed.sum(1, keepdim=True)
            probed = marked_positions(is_probed.where(room > 0, is_changed))
            extremes = (colours_at(base, probed) > 127).byte() * 255
            losses = sweep(
                oracle, base, probed, extremes, lambda s: batch.criterion.log_odds(s.logits)
            )
            best = probed.gather(1, losses.argsort(dim=1, stable=True)[:, : self.per_round])
            # Where fewer were probed, the best stands in for the missing.
            best = best.where(best >= 0, best[:, :1])
            is_new = ~is_changed.gather(1, best)
            allowed = best.where(~is_new | (is_new.cumsum(1) <= room), best[:, :1])
            set_pixels(base, allowed, self._stretched(colours_at(base, allowed)))
            is_changed.scatter_(1, allowed, True)
            oracle.scores_of_edits(base, best[:, :1], colours_at(base, best[:, :1]))
            centres = base.new_zeros(is_changed.shape, dtype=torch.float32).scatter_(1, best, 1)
            side = 2 * self.radius + 1
            near = functional.max_pool2d(centres.view(count, height, width), side, 1, self.radius)
            is_probed = near.flatten(1) > 0
        oracle.stop(oracle.active, StopReason.LAST_ROUND)

    def _stretched(self, colours: Tensor) -> Tensor:
        """Scale about mid-grey, and wrap what leaves the range round to its other end."""
        return (((colours.double() - 127.5) * self.factor + 127.5) % 255).round().byte()


def _first_probes(area: int) -> int:
    return max(1, area // 10)
