"""The adaptive few-pixel search."""

from typing import ClassVar, Literal

import torch
from pydantic import Field, PositiveInt

from pixelaudit.attacks.base import Access, L0Attack, Shape
from pixelaudit.attacks.l0.pixel.constants import USUAL_QUERIES
from pixelaudit.attacks.l0.pixel.fewest import fewest_pixels
from pixelaudit.attacks.l0.pixel.search import SwapSearch
from pixelaudit.core.outcome import StopReason
from pixelaudit.core.threat import L0, ThreatModel
from pixelaudit.oracle.batch import Batch
from pixelaudit.oracle.oracle import Oracle


class Pixel(L0Attack):
    """Learns from its probes where the image is sensitive, and reads scores only.

    `pixels="min"` looks for the fewest pixels. With `give_up` it leaves an image early if it is
    far from being fooled; it is more patient when `queries` is above the default of 1,000.
    """

    name: ClassVar[str] = "pixel"

    pixels: PositiveInt | Literal["min"] = Field(default=1, union_mode="left_to_right")  # type: ignore[assignment]
    give_up: bool = True

    @property
    def threat_model(self) -> ThreatModel:
        return L0(None if self.pixels == "min" else self.pixels)

    @property
    def edits_one_pixel(self) -> bool:
        return True

    def default_queries(self, shape: Shape) -> int:
        # What is beyond the usual is only spent on finding a first example, and on pruning.
        return USUAL_QUERIES * (4 if self.pixels == "min" else 1)

    def run(self, oracle: Oracle, batch: Batch) -> None:
        effort = self.queries or USUAL_QUERIES
        search = SwapSearch(oracle, batch, self.pixels == 1, self.access == "gradients", effort)
        search.start(oracle.active.nonzero()[:, 0])
        if self.pixels == "min":
            fewest_pixels(oracle, batch, search, effort, self.give_up)
            return
        pixels = torch.full_like(oracle.remaining, self.pixels)
        while True:
            if self.give_up:
                oracle.stop(search.stopping.is_hopeless(pixels), StopReason.GAVE_UP)
            if len(rows := oracle.refill()):
                search.start(rows)
                if batch.shared:  # what other targets found may show at once that there is no hope
                    continue
            search.round(pixels, oracle.active)


class PixelGrad(Pixel):
    """The same search, which also looks first where the gradient is steep."""

    name: ClassVar[str] = "pixel-grad"
    access: ClassVar[Access] = "gradients"
