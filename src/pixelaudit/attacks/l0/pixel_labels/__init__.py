"""The few-pixel search for a model that gives only its answer."""

from typing import ClassVar

from torch import Tensor

from pixelaudit.attacks.base import Access, L0Attack, Shape
from pixelaudit.attacks.l0.pixel_labels.gain_map import GainMap
from pixelaudit.attacks.l0.pixel_labels.search import HelpedSearch
from pixelaudit.attacks.lp.rays import RaySearch
from pixelaudit.core.outcome import StopReason
from pixelaudit.core.threat import per_image
from pixelaudit.oracle.batch import Batch
from pixelaudit.oracle.oracle import Oracle

_DEFAULT_QUERIES = 10_000
_START_TRIES, _HELPER_QUERIES = 300, 60
_ROUNDS = 24


class PixelLabels(L0Attack):
    name: ClassVar[str] = "pixel-labels"
    access: ClassVar[Access] = "labels"

    give_up: bool = True

    @property
    def edits_one_pixel(self) -> bool:
        return True

    def default_queries(self, shape: Shape) -> int:
        return _DEFAULT_QUERIES

    def run(self, oracle: Oracle, batch: Batch) -> None:
        gain_map = GainMap(batch, self.pixels == 1)
        while True:
            search = HelpedSearch(oracle, batch, self.pixels, _helper(oracle, batch), gain_map)
            for _ in range(_ROUNDS):
                search.round()


def _helper(oracle: Oracle, batch: Batch) -> Tensor:
    rays = RaySearch(oracle, batch, False, 0, _START_TRIES)
    for _ in range(_HELPER_QUERIES):
        rays.step()
    return rays.direction * per_image(rays.radius)
