"""Sparse-RS (Croce, Andriushchenko, Singh, Flammarion and Hein), the black-box reference."""

from bisect import bisect_left
from typing import ClassVar

import numpy as np
from pydantic import Field

from pixelaudit.attacks.base import FixedPixelAttack, Search, Shape, Task
from pixelaudit.core.arrays import Ints, Pixels
from pixelaudit.core.edits import Candidates, corner_colours

# Once these shares of the budget are spent, the share of pixels replaced falls by these factors.
_MILESTONES = (0.005, 0.02, 0.05, 0.1, 0.2, 0.4, 0.6, 0.8)
_DIVISORS = (2, 4, 5, 6, 8, 10, 12, 15, 20)


class SparseRS(FixedPixelAttack):
    """Replaces some of the pixels with random ones at each query, and keeps what helps.
    `p_init` is 0.3 by default, or 0.1 with a target."""

    name: ClassVar[str] = "sparse-rs"

    p_init: float | None = Field(default=None, gt=0, le=1)

    def default_queries(self, shape: Shape) -> int:
        return 2000

    def search(self, task: Task) -> Search:
        rng, goal, palette = task.rng, task.goal, corner_colours(task.channels)
        loss_of = goal.margin if goal.target is None else goal.loss
        p_init = self.p_init or (0.3 if goal.target is None else 0.1)

        def new_corners(places: Ints) -> Pixels:
            """A random corner for each, and never the colour that is there already."""
            is_there = (task.clean.reshape(-1, 1, task.channels)[places] == palette).all(axis=2)
            corners: Pixels = palette[np.where(is_there, -1, rng.random(is_there.shape)).argmax(1)]
            return corners

        positions = rng.choice(task.positions, self.pixels, replace=False)
        colours = new_corners(positions)
        [best] = loss_of((yield Candidates(positions[None], colours[None])))
        for spent in range(1, task.queries):
            share = p_init / _DIVISORS[bisect_left(_MILESTONES, spent / task.queries)]
            count = max(1, int(share * self.pixels))
            leaving = rng.choice(self.pixels, count, replace=False)
            # Enough draws that `count` of them are new, unless nearly every position is in use.
            drawn = rng.choice(
                task.positions, min(task.positions, self.pixels + count), replace=False
            )
            arriving = drawn[~np.isin(drawn, positions)][:count]
            new_positions, new_colours = positions.copy(), colours.copy()
            new_positions[leaving[: len(arriving)]] = arriving
            new_colours[leaving] = new_corners(new_positions[leaving])
            [loss] = loss_of((yield Candidates(new_positions[None], new_colours[None])))
            if loss < best:
                positions, colours, best = new_positions, new_colours, loss
        return "budget"
