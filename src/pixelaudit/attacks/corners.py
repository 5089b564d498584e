"""Every position with every corner of the colour cube."""

from typing import ClassVar

import numpy as np

from pixelaudit.attacks.base import FixedPixelAttack, Search, Shape, Task, scored
from pixelaudit.core.edits import Candidates, Colour, corner_colours


class Corners(FixedPixelAttack):
    """Exhaustive for one pixel. For more, it keeps the best one and sweeps again."""

    name: ClassVar[str] = "corners"

    def default_queries(self, shape: Shape) -> int:
        height, width, channels = shape
        return int(self.pixels * height * width * 2**channels)

    @property
    def ignores_scores(self) -> bool:
        return self.pixels == 1

    @property
    def sets_one_pixel_at_a_time(self) -> bool:
        return True

    def search(self, task: Task) -> Search:
        palette = corner_colours(task.channels)
        distances = np.abs(task.clean.reshape(-1, 1, task.channels) - palette.astype(np.int16))
        # The largest changes first, since they succeed most often.
        order = np.argsort(-distances.sum(axis=-1, dtype=np.int16), axis=None, kind="stable")
        positions, corners = np.divmod(order[:, None], len(palette))
        kept: dict[int, Colour] = {}
        for _ in range(self.pixels):
            free = ~np.isin(positions[:, 0], list(kept))
            sweep = Candidates(positions[free], palette[corners[free]], kept)
            margins = yield from scored(sweep, task.goal.margin)
            kept = dict(sweep.edit(int(margins.argmin())))
        return "tried all"
