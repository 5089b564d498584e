"""Every position with every corner of the colour cube."""

from typing import ClassVar

import torch

from pixelaudit.attacks.base import L0Attack, Shape
from pixelaudit.attacks.l0.sweep import add_greedily, palette_for
from pixelaudit.oracle.batch import Batch
from pixelaudit.oracle.oracle import Oracle


class Corners(L0Attack):
    """Exhaustive for one pixel. For more, it keeps the best one and sweeps again."""

    name: ClassVar[str] = "corners"

    def default_queries(self, shape: Shape) -> int:
        height, width, channels = shape
        return int(self.pixels * height * width * 2**channels)

    @property
    def ignores_scores(self) -> bool:
        return self.pixels == 1

    @property
    def edits_one_pixel(self) -> bool:
        return True

    def run(self, oracle: Oracle, batch: Batch) -> None:
        palette = palette_for(batch.images)
        gaps = (
            (batch.images.flatten(1, 2)[:, :, None] - palette.short())
            .abs_()
            .sum(3, dtype=torch.int16)
        )
        # The largest changes first, since they succeed most often.
        order = gaps.flatten(1).argsort(dim=1, descending=True, stable=True)[
            :, : oracle.query_cap + 1
        ]
        positions, colours = order // len(palette), palette[order % len(palette)]
        add_greedily(oracle, batch, positions, colours, self.pixels)
