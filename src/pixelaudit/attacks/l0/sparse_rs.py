"""Sparse-RS (Croce, Andriushchenko, Singh, Flammarion and Hein), the black-box reference."""

from bisect import bisect_left
from typing import ClassVar

from pydantic import Field
from torch import Tensor

from pixelaudit.attacks.base import L0Attack, Shape
from pixelaudit.attacks.l0.sweep import palette_for
from pixelaudit.core.outcome import StopReason
from pixelaudit.oracle.batch import Batch
from pixelaudit.oracle.edits import colours_at
from pixelaudit.oracle.oracle import Oracle

# Once these shares of the budget are spent, the share of pixels replaced falls by these factors.
_MILESTONES = (0.005, 0.02, 0.05, 0.1, 0.2, 0.4, 0.6, 0.8)
_DIVISORS = (2, 4, 5, 6, 8, 10, 12, 15, 20)


class SparseRS(L0Attack):
    """Replaces some of the pixels with random ones at each query, and keeps what helps.

    `p_init` is 0.3 by default, or 0.1 with a target."""

    name: ClassVar[str] = "sparse-rs"

    p_init: float | None = Field(default=None, gt=0, le=1)

    def default_queries(self, shape: Shape) -> int:
        return 2000

    def run(self, oracle: Oracle, batch: Batch) -> None:
        random, criterion, palette = batch.random, batch.criterion, palette_for(batch.images)
        area = batch.images.shape[1] * batch.images.shape[2]
        p_init = self.p_init or (0.1 if criterion.is_targeted else 0.3)

        def new_corners(positions: Tensor) -> Tensor:
            """A random corner for each, and never the colour that is there already."""
            is_new = (colours_at(batch.images, positions)[:, :, None] != palette).any(3)
            return (random.uniform(*is_new.shape[1:]) * is_new).argmax(2)

        def loss_at(positions: Tensor, corners: Tensor) -> Tensor:
            logits, margin = oracle.scores_of_edits(
                None, positions[:, None], palette[corners][:, None]
            )
            return criterion.log_odds(logits) if criterion.is_targeted else margin

        positions = random.uniform(area).topk(self.pixels).indices
        corners = new_corners(positions)
        lowest = loss_at(positions, corners)
        for spent in range(1, oracle.query_cap):
            share = p_init / _DIVISORS[bisect_left(_MILESTONES, spent / oracle.query_cap)]
            count = max(1, int(share * self.pixels))
            leaving = random.uniform(self.pixels).topk(count).indices
            # A lone pixel may stay, or the right position would keep a wrong colour for ever.
            taken = positions if self.pixels > 1 else positions[:, :0]
            luck, arriving = random.uniform(area).scatter_(1, taken, 0).topk(count)
            # If every position is in use, a pixel only changes its colour.
            arriving = arriving.where(luck > 0, positions.gather(1, leaving))
            tried = positions.scatter(1, leaving, arriving)
            tried_corners = corners.scatter(1, leaving, new_corners(arriving))
            loss = loss_at(tried, tried_corners)
            positions = tried.where(loss < lowest, positions)
            corners, lowest = tried_corners.where(loss < lowest, corners), lowest.minimum(loss)
        oracle.stop(oracle.active, StopReason.BUDGET)
