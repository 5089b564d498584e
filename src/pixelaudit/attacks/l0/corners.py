"""Every position with every corner of the colour cube."""

from typing import ClassVar

import torch

from pixelaudit.attacks.base import L0Attack, Shape
from pixelaudit.attacks.l0.sweep import palette_for, set_pixels, sweep
from pixelaudit.core.outcome import StopReason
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
        base, palette = batch.images.clone(), palette_for(batch.images)
        gaps = (base.flatten(1, 2)[:, :, None] - palette.short()).abs_().sum(3, dtype=torch.int16)
        # The largest changes first, since they succeed most often.
        order = gaps.flatten(1).argsort(dim=1, descending=True, stable=True)[
            :, : oracle.query_cap + 1
        ]
        positions, colours = order // len(palette), palette[order % len(palette)]
        rows = torch.arange(len(batch), device=base.device)[:, None]
        for _ in range(self.pixels):
            margins = sweep(oracle, base, positions, colours, lambda scores: scores.margin)
            best = rows, margins.argmin(1, keepdim=True)
            set_pixels(base, positions[best], colours[best])
            positions = positions.where(positions != positions[best], -1)
        oracle.stop(oracle.active, StopReason.TRIED_ALL)
