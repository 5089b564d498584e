"""The answer of a model behind `masking`, from the logits of an image's views."""

import math
from functools import reduce

import torch
from torch import Tensor, nn

from pixelaudit.core.lattices import Lattices, blind_views
from pixelaudit.core.rule import Rule

_HUGE = 1e30


class DoubleMasking(nn.Module):
    """The answer is the class that some set of blind views all give, and else the whole image's.

    Any two such sets share a view, so there is at most one such class. Only the answer scores above
    zero. The scores are continuous, so an attack has them and their gradients to follow.
    """

    blind: Tensor
    offsets: Tensor

    def __init__(self, lattices: Lattices, rule: Rule) -> None:
        super().__init__()
        self.register_buffer("blind", torch.from_numpy(blind_views(lattices)))
        self.register_buffer("offsets", torch.tensor(0.0 if rule.offsets is None else rule.offsets))

    def forward(self, logits: Tensor) -> Tensor:
        """From (N, views, classes) to (N, classes), for the same rule to read."""
        margins = class_margins(logits - self.offsets)
        columns = (margins.index_select(1, column) for column in self.blind.unbind(1))
        unanimous = reduce(torch.minimum, columns).amax(1)
        best = unanimous.maximum(margins[:, 0].minimum(-_best_of_the_others(unanimous)))
        # Halved, because a margin counts both for the first class and against the second.
        return (best / 2 + self.offsets).where(best > -math.inf, math.nan)


def class_margins(logits: Tensor) -> Tensor:
    """How far each class is ahead of all the others. A row with a NaN is against every class."""
    is_nan = logits.isnan().any(-1, keepdim=True)
    logits = logits.masked_fill(is_nan, 0).clamp(-_HUGE, _HUGE)
    return (logits - _best_of_the_others(logits)).masked_fill(is_nan, -math.inf)


def _best_of_the_others(scores: Tensor) -> Tensor:
    first, second = torch.split(scores.topk(2).values, 1, -1)
    return second.where(scores == first, first)
