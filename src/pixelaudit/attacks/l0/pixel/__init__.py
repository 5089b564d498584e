"""The adaptive few-pixel search."""

import math
from typing import ClassVar, Literal

import torch
from pydantic import Field, PositiveInt

from pixelaudit import attacks
from pixelaudit.attacks.base import Access, L0Attack, ModelTraits, Round, Shape, Stage
from pixelaudit.attacks.l0.known import KnownPixels
from pixelaudit.attacks.l0.pixel.constants import (
    GUIDED_QUERIES,
    KNOWN_QUERIES,
    MANY_PIXELS,
    NEAR_MISS_QUERIES,
    SECOND_TRY,
    SMALL_IMAGE,
    SWEPT_QUERIES,
    USUAL_QUERIES,
)
from pixelaudit.attacks.l0.pixel.fewest import fewest_pixels
from pixelaudit.attacks.l0.pixel.search import SwapSearch
from pixelaudit.attacks.lp.rays import RayS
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
    escalates: ClassVar[bool] = True
    pixels: PositiveInt | Literal["min"] = Field(default=1, union_mode="left_to_right")  # type: ignore[assignment]
    give_up: bool = True

    @property
    def threat_model(self) -> ThreatModel:
        return L0(None if self.pixels == "min" else self.pixels, self.upload)

    @property
    def edits_one_pixel(self) -> bool:
        return True

    def default_queries(self, shape: Shape) -> int:
        if self.pixels == "min":  # beyond the usual, only to find a first example and to prune it
            return 4 * USUAL_QUERIES
        return NEAR_MISS_QUERIES if self._pursues_near_misses else USUAL_QUERIES

    @property
    def _pursues_near_misses(self) -> bool:
        return self.pixels == 1 and self.queries is None and self.stops_at_success

    def usual_queries(self, shape: Shape) -> float:
        is_quick = self.give_up and self.pixels != "min" and shape[0] * shape[1] <= SMALL_IMAGE
        usual = min(self.query_cap(shape), self.queries or USUAL_QUERIES)
        return usual / (4 if is_quick and self.stops_at_success else 1)

    @property
    def family(self) -> str:
        rest = self.model_dump(exclude={"pixels"})
        return f"{self.name}{rest}" if self.stops_at_success else str(self)

    def stages(self, model: ModelTraits) -> list[Stage]:
        common = self.model_dump(include={"target", "stop", "hide_below", "confidence"})
        pixels = 1 if self.pixels == "min" else self.pixels
        known = KnownPixels(pixels=pixels, queries=KNOWN_QUERIES * pixels, **common)
        later = [
            Stage(KnownPixels(queries=SWEPT_QUERIES, **common), "hinted", Round.SPOT_CHECK),
            Stage(known, "hinted", Round.FOLLOW_UP),
        ]
        if self.pixels == "min":
            return [Stage(self), *later]
        by_labels = attacks.PixelLabels(pixels=pixels, give_up=self.give_up, **common)
        first = [Stage(self), Stage(by_labels, "blind")]
        if self.access == "gradients" and pixels > 1 and math.prod(model.shape[:2]) <= SMALL_IMAGE:
            # A greedy search can end in a poor set, and one without gradients takes another path.
            first.append(Stage(Pixel(pixels=pixels, **common), near=SECOND_TRY))
        if model.access == "labels" and self.access == "scores":
            first = [Stage(by_labels)]
        else:  # if labels beat the scores in an Lp spot check, the scores misled this search too
            later.append(Stage(by_labels, "always", Round.FOLLOW_UP, RayS.name))
        return [Stage(known, "hinted"), *first, *later]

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
                is_hopeless = search.stopping.is_hopeless(pixels) & ~batch.is_rival_hidden
                oracle.stop(is_hopeless, StopReason.GAVE_UP)
            if self._pursues_near_misses:
                oracle.stop(search.stopping.is_past_its_time(), StopReason.BUDGET)
            if len(rows := oracle.refill()):
                search.start(rows)
                if batch.shared:  # what other targets found may show at once that there is no hope
                    continue
            search.round(pixels, oracle.active)


class PixelGrad(Pixel):
    """The same search, which also looks first where the gradient is steep."""

    name: ClassVar[str] = "pixel-grad"
    access: ClassVar[Access] = "gradients"

    def default_queries(self, shape: Shape) -> int:
        is_large = shape[0] * shape[1] > SMALL_IMAGE
        is_few = self.pixels != "min" and 1 < self.pixels < MANY_PIXELS
        return GUIDED_QUERIES if is_large and is_few else super().default_queries(shape)
