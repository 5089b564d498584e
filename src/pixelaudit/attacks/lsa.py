"""Local search (Narodytska and Kasiviswanathan), the one-pixel paper's rival."""

from typing import ClassVar

import numpy as np
from pydantic import Field

from pixelaudit.attacks.base import FixedPixelAttack, Search, Shape, Task, scored
from pixelaudit.core.arrays import Pixels
from pixelaudit.core.edits import Candidates, Colour


class LocalSearch(FixedPixelAttack):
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
        positions = shape[0] * shape[1]
        squares = min(positions, self.per_round * (2 * self.radius + 1) ** 2)
        return _first_probes(positions) + (self.rounds - 1) * squares + self.rounds

    @property
    def sets_one_pixel_at_a_time(self) -> bool:
        return True

    def search(self, task: Task) -> Search:
        height, width, channels = task.clean.shape
        image = task.clean.reshape(-1, channels).copy()
        changed: dict[int, Colour] = {}
        probed = task.rng.choice(task.positions, _first_probes(task.positions), replace=False)
        for _ in range(self.rounds):
            if len(changed) == self.pixels:
                probed = np.array(list(changed))
            extremes = np.where(image[probed] > 127, 255, 0).astype(np.uint8)
            probes = Candidates(probed[:, None], extremes[:, None], changed)
            losses = yield from scored(probes, task.goal.loss)
            best = probed[np.argsort(losses, kind="stable")[: self.per_round]]

            changed = dict(changed)
            for position in best.tolist():
                if position in changed or len(changed) < self.pixels:
                    image[position] = self._stretch(image[position])
                    changed[position] = tuple(image[position].tolist())
            yield Candidates(best[:1, None], image[best[:1, None]], changed)

            near = np.zeros((height, width), bool)
            for row, column in zip(*np.divmod(best, width), strict=True):
                top, left = max(row - self.radius, 0), max(column - self.radius, 0)
                near[top : row + self.radius + 1, left : column + self.radius + 1] = True
            probed = np.flatnonzero(near)
        return "last round"

    def _stretch(self, colour: Pixels) -> Pixels:
        """Scale about mid-grey, and wrap what leaves the range round to its other end."""
        stretched: Pixels = np.rint(((colour - 127.5) * self.factor + 127.5) % 255).astype(np.uint8)
        return stretched


def _first_probes(positions: int) -> int:
    return max(1, positions // 10)
