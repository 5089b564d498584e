"""Random search, the one-pixel paper's baseline."""

from typing import ClassVar

from pixelaudit.attacks.base import L0Attack
from pixelaudit.oracle.batch import Batch
from pixelaudit.oracle.oracle import Oracle

_PER_CALL = 50


class Random(L0Attack):
    """Uniformly random positions and colours."""

    name: ClassVar[str] = "random"

    @property
    def ignores_scores(self) -> bool:
        return True

    def run(self, oracle: Oracle, batch: Batch) -> None:
        _, height, width, channels = batch.images.shape
        while True:
            positions = batch.random.integers(height * width, _PER_CALL, self.pixels)
            colours = batch.random.integers(256, _PER_CALL, self.pixels, channels)
            oracle.scores_of_edits(None, positions, colours)
