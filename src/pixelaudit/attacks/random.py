"""Random search, the one-pixel paper's baseline."""

from typing import ClassVar

import numpy as np

from pixelaudit.attacks.base import FixedPixelAttack, Search, Task
from pixelaudit.core.edits import Candidates

_PER_ASK = 50


class Random(FixedPixelAttack):
    """Uniformly random positions and colours."""

    name: ClassVar[str] = "random"

    @property
    def ignores_scores(self) -> bool:
        return True

    def search(self, task: Task) -> Search:
        each = (_PER_ASK, self.pixels)
        while True:
            positions = task.rng.integers(task.positions, size=each)
            colours = task.rng.integers(256, size=(*each, task.channels), dtype=np.uint8)
            yield Candidates(positions, colours)
