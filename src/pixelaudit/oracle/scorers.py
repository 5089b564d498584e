"""The ways to score edits: as whole images, by the cone, and in two precisions."""

import torch
from torch import Tensor

from pixelaudit.core.backoff import Backoff
from pixelaudit.graph.cone.tables import Pixel
from pixelaudit.graph.network import ConeNetwork
from pixelaudit.models.scores import OutputKind
from pixelaudit.oracle.criterion import Criterion
from pixelaudit.oracle.edits import Edits, EditScorer, differing
from pixelaudit.oracle.forms import Form, as_logits

# Each move adds a little rounding error to the cache; filling it anew clears that.
_MOVES_PER_FILL = 64


class DenseScorer:
    def __init__(self, form: Form) -> None:
        self._form = form

    def load(self, slots: Tensor, images: Tensor, logits: Tensor) -> None:
        pass

    def score(self, edits: Edits, criterion: Criterion) -> Tensor:
        """Renders one batch at a time: all of the images together could fill the memory."""
        form = self._form
        parts = form.backoff.map(
            lambda part: form.once(edits.part(part).render()), len(edits.slots)
        )
        return torch.cat(parts)


class ConeScorer:
    """Keeps each slot's base image cached. Edits of several pixels at once go to `dense`."""

    def __init__(
        self, network: ConeNetwork, kind: OutputKind, dense: EditScorer, like: Tensor
    ) -> None:
        self._network, self._kind, self._dense, self._like = network, kind, dense, like
        self._scoring, self._filling = Backoff(), Backoff(network.fill_size)
        self._cached = torch.empty(0)
        # Past the limit, a slot must be filled anew.
        self._moves = torch.full((network.slots,), _MOVES_PER_FILL + 1, device=like.device)

    def load(self, slots: Tensor, images: Tensor, logits: Tensor) -> None:
        self._moves[slots] = _MOVES_PER_FILL + 1

    @torch.inference_mode()
    def score(self, edits: Edits, criterion: Criterion) -> Tensor:
        if edits.positions.shape[1] > 1:
            return self._dense.score(edits, criterion)
        self._rebase(edits.bases, torch.unique_consecutive(edits.slots))
        parts = self._scoring.map(
            lambda part: self._network.score(*_pixels(edits.part(part))), len(edits.slots)
        )
        return as_logits(torch.cat(parts), self._kind)

    def _rebase(self, bases: Tensor, slots: Tensor) -> None:
        """Brings the slots to their bases, pixel by pixel or anew, whichever is cheaper."""
        network = self._network
        if self._cached.shape[1:] != bases.shape[1:]:
            self._cached = bases.new_zeros(network.slots, *bases.shape[1:])
        is_changed = (bases != self._cached[: len(bases)]).flatten(1).byte().amax(1).bool()
        slots = slots[is_changed[slots] | (self._moves[slots] > _MOVES_PER_FILL)]
        if not len(slots):
            return
        changed = differing(bases[slots], self._cached[slots])
        counts = changed.sum(1)
        moves = self._moves[slots] + counts
        is_moved = (counts * network.move_cost <= network.fill_cost) & (moves <= _MOVES_PER_FILL)
        self._moves[slots] = _MOVES_PER_FILL + 1  # in case memory runs out half-way
        filled = slots[~is_moved]

        def fill(part: slice) -> None:
            images = bases[filled[part]].permute(0, 3, 1, 2).to(self._like.dtype)
            network.fill(filled[part], images)

        self._filling.map(fill, len(filled))
        # The cones of one image's pixels may overlap, so it moves one pixel at a time.
        turns = changed.cumsum(1) * (changed & is_moved[:, None]) if is_moved.any() else counts[:0]
        for turn in range(1, int(turns.max()) + 1 if len(turns) else 0):
            rows, positions = (turns == turn).nonzero().T
            colours = bases.flatten(1, 2)[slots[rows], positions]
            network.move(*_pixels(Edits(bases, slots[rows], positions[:, None], colours[:, None])))
        self._cached[slots], self._moves[slots] = bases[slots], moves * is_moved


def _pixels(edits: Edits) -> tuple[Pixel, Tensor]:
    positions, width = edits.positions[:, 0], edits.bases.shape[2]
    return Pixel(edits.slots, positions // width, positions % width), edits.colours[:, 0]


class MixedScorer:
    """Searches in low precision, and scores again exactly whatever comes within `doubt`."""

    def __init__(self, rough: EditScorer, exact: EditScorer, doubt: float, offsets: Tensor) -> None:
        """`offsets` is room for a row of logits for each slot."""
        self._rough, self._exact, self._doubt, self._offsets = rough, exact, doubt, offsets

    def load(self, slots: Tensor, images: Tensor, logits: Tensor) -> None:
        for scorer in (self._rough, self._exact):
            scorer.load(slots, images, logits)
        # Rounded weights shift all of an image's scores alike. Its clean scores show how far.
        bases = images.new_zeros(len(self._offsets), *images.shape[1:]).index_copy_(
            0, slots, images
        )
        rounded = self._rough.score(Edits.none(bases, slots), Criterion(slots))
        self._offsets[slots] = logits - rounded

    def score(self, edits: Edits, criterion: Criterion) -> Tensor:
        logits = self._rough.score(edits, criterion) + self._offsets[edits.slots]
        close = (~(criterion[edits.slots].margin(logits) >= self._doubt)).nonzero()[:, 0]
        if len(close):
            logits[close] = self._exact.score(edits.part(close), criterion)
        return logits
