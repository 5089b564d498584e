"""One pixel of a photo becomes a small patch of the model's input, which has a cone too."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from pixelaudit.core.logits import TOLERANCE, disagreement
from pixelaudit.graph.cone.tables import Pixel
from pixelaudit.graph.network import ConeNetwork
from pixelaudit.models.scores import OutputKind
from pixelaudit.oracle.criterion import Criterion
from pixelaudit.oracle.edits import Edits, EditScorer
from pixelaudit.oracle.forms import as_logits

_SIDES = 4, 10, 18


class PatchScorer:
    """For edits of one base image. Those that no worthwhile square holds go to `dense`."""

    def __init__(
        self, cone_for: Callable[[int], ConeNetwork | None], kind: OutputKind, dense: EditScorer
    ) -> None:
        self._cone_for, self._kind, self._dense = cache(cone_for), kind, dense
        self._bases: dict[int, Tensor] = {}  # that each side's cone has cached
        self._agrees: dict[int, bool] = {}  # with `dense`, on the first edit that it was given

    def load(self, slots: Tensor, images: Tensor, logits: Tensor) -> None:
        self._dense.load(slots, images, logits)

    @torch.inference_mode()
    def score(self, edits: Edits, criterion: Criterion) -> Tensor:
        [base], images = edits.bases, edits.render()
        changed = (images != base).any(3)
        (rows, heights), (columns, widths) = _span(changed.any(2)), _span(changed.any(1))
        extents = heights.maximum(widths)
        # A cone takes its candidates in eights, so one side serves all but the widest few.
        usual = int(extents.quantile(0.75, interpolation="higher")) if changed.any() else 0
        side = next((side for side in _SIDES if 0 < usual <= side), 0)
        cone = self._cone_for(side) if side and self._agrees.get(side, True) else None
        if cone is None:
            return self._dense.score(edits, criterion)
        if side not in self._bases or not torch.equal(self._bases[side], base):
            cone.fill(edits.slots[:1], base[None].permute(0, 3, 1, 2).to(cone.dtype))
            self._bases[side] = base.clone()
        fitting, wide = (extents <= side).nonzero()[:, 0], (extents > side).nonzero()[:, 0]
        rows = rows[fitting].clamp_max(base.shape[0] - side)
        columns = columns[fitting].clamp_max(base.shape[1] - side)
        squares = images.unfold(1, side, 1).unfold(2, side, 1)[fitting, rows, columns]
        raw = cone.score(Pixel(edits.slots[fitting], rows, columns), squares.movedim(1, 3))
        found = as_logits(raw, self._kind)
        if side not in self._agrees:
            expected = self._dense.score(edits.part(fitting[:1]), criterion)
            error = disagreement(found[:1].numpy(force=True), expected.numpy(force=True))
            self._agrees[side] = error <= TOLERANCE
            if not self._agrees[side]:
                return self._dense.score(edits, criterion)
        logits = found.new_empty(len(images), found.shape[1]).index_copy_(0, fitting, found)
        if len(wide):
            logits[wide] = self._dense.score(edits.part(wide), criterion)
        return logits


def _span(is_changed: Tensor) -> tuple[Tensor, Tensor]:
    """The first changed line of each image, and how many lines there are up to its last."""
    first, from_end = is_changed.byte().argmax(1), is_changed.flip(1).byte().argmax(1)
    return first, ((is_changed.shape[1] - from_end - first) * is_changed.any(1)).float()
