"""The few-pixel search for a model that gives only its answer."""

from itertools import chain, repeat
from typing import ClassVar

import torch
from torch import Tensor

from pixelaudit.attacks.base import Access, L0Attack, Shape
from pixelaudit.attacks.l0.corners import Corners
from pixelaudit.attacks.l0.pixel_labels.search import HelpedSearch
from pixelaudit.attacks.lp.rays import RaySearch
from pixelaudit.core.outcome import StopReason
from pixelaudit.core.threat import per_image
from pixelaudit.oracle.batch import Batch
from pixelaudit.oracle.oracle import Oracle

_DEFAULT_QUERIES = 10_000
_START_TRIES, _HELPER_QUERIES = 300, 60
_LEAST_ROUNDS, _ROUNDS_PER_PIXEL = 12, 4  # with each helper
# An image is hopeless if, after so many helpers, its pixels never needed less of one than this.
_HOPELESS_NEEDS = (0.8, 0.7, 0.6, 0.55)


class PixelLabels(L0Attack):
    """Adds a dense perturbation that all but changes the answer, and swaps it for pixels.

    Near the decision boundary, the answer alone tells which one-pixel edits help. With `give_up`
    it leaves an image early if the best pixels still need most of that help. A search for one pixel
    ends with all corners instead, if `queries` has room for them.
    """

    name: ClassVar[str] = "pixel-labels"
    access: ClassVar[Access] = "labels"

    give_up: bool = True

    @property
    def edits_one_pixel(self) -> bool:
        return True

    def default_queries(self, shape: Shape) -> int:
        return _DEFAULT_QUERIES

    def run(self, oracle: Oracle, batch: Batch) -> None:
        search = HelpedSearch(oracle, batch, self.pixels)
        corners, shape = Corners(), tuple(batch.images.shape[1:])
        ends_with_corners = self.pixels == 1 and corners.query_cap(shape) <= oracle.query_cap
        least_need = torch.ones_like(search.need)
        for hopeless_need in chain(_HOPELESS_NEEDS, repeat(_HOPELESS_NEEDS[-1])):
            search.restart(helper := _find_helper(oracle, batch))
            for _ in range(max(_LEAST_ROUNDS, _ROUNDS_PER_PIXEL * self.pixels)):
                search.round()
                if not oracle.active.any():
                    return
            if ends_with_corners:  # a helper can lean to one class, and hide a pixel for another
                corners.run(oracle, batch)
                return
            least_need = least_need.minimum(search.need)
            if self.give_up:  # without a helper, nothing was learnt about how far it is
                is_helped = helper.flatten(1).any(1)
                oracle.stop(is_helped & (least_need > hopeless_need), StopReason.GAVE_UP)


def _find_helper(oracle: Oracle, batch: Batch) -> Tensor:
    """The fainter it is, the more alike an edit acts with it and without. Zero if none is found."""
    rays = RaySearch(oracle, batch, is_l2=False, least_radius=0, tries=_START_TRIES)
    for _ in range(_HELPER_QUERIES):
        rays.step()
    return rays.direction * per_image(rays.radius)
