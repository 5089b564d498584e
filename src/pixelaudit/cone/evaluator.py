"""Serves searches from a `ConeNetwork`, and keeps each one's base image cached."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from pixelaudit.cone.network import ConeNetwork
from pixelaudit.cone.tables import Batch
from pixelaudit.core.arrays import Floats, Ints, Pixels
from pixelaudit.core.asks import Evaluator, Request, split_like
from pixelaudit.core.edits import Colour, Edit, apply_edit, colour_at
from pixelaudit.core.room import Room
from pixelaudit.models.torch_module import TorchBackend, to_numpy

# Each move adds a little rounding error to the cache; filling it anew clears that.
_MOVES_PER_FILL = 64


@dataclass
class _Base:
    clean: Pixels
    edit: Edit
    moves: int = 0


class ConeEvaluator:
    """Candidates that set several pixels at once go to `dense`."""

    def __init__(
        self,
        network: ConeNetwork,
        backend: TorchBackend,
        as_logits: Callable[[Floats], Floats],
        dense: Evaluator,
    ) -> None:
        self._network, self._backend = network, backend
        self._as_logits, self._dense = as_logits, dense
        self._bases: dict[int, _Base] = {}
        self._room = Room()
        self.slots, self.batch_size = min(network.slots, dense.slots), network.batch_size

    def score(self, requests: Sequence[Request]) -> list[Floats]:
        ours = [request for request in requests if request.candidates.positions.shape[1] == 1]
        others = [request for request in requests if request.candidates.positions.shape[1] > 1]
        answers: dict[int, Floats] = {}
        for group, score in ((ours, self._score_cones), (others, self._dense.score)):
            if group:
                answers.update(zip((request.slot for request in group), score(group), strict=True))
        return [answers[request.slot] for request in requests]

    def _score_cones(self, requests: Sequence[Request]) -> list[Floats]:
        while True:
            try:
                return self._try_cones(requests)
            except Exception as error:
                self._bases.clear()  # a cache may be half filled
                self._room.shrink(error, self.batch_size)
                self.batch_size = self._room.most
                self._network.fill_size = max(self._network.fill_size // 2, 1)

    def _try_cones(self, requests: Sequence[Request]) -> list[Floats]:
        slots = np.concatenate([np.full(len(r.candidates), r.slot) for r in requests])
        positions = np.concatenate([r.candidates.positions[:, 0] for r in requests])
        colours = np.concatenate([r.candidates.colours[:, 0] for r in requests])
        with self._backend.evaluating(), torch.inference_mode():
            self._rebase(requests)
            batches = self._batches(slots, positions, colours, requests[0].clean.shape[1])
            raw = torch.cat([self._network.score(*batch) for batch in batches])
        return split_like(requests, self._as_logits(to_numpy(raw)))

    def _batches(
        self, slots: Ints, positions: Ints, colours: Pixels, width: int
    ) -> Iterator[tuple[Batch, torch.Tensor]]:
        """All candidates at once, until memory runs out."""
        table = np.column_stack([slots, *np.divmod(positions, width), colours]).astype(np.int64)
        columns = torch.from_numpy(table.T.copy()).to(self._backend.like.device)
        for part in torch.split(columns, min(self._room.most, len(table)), dim=1):
            yield Batch(*part[:3]), part[3:].T

    def _rebase(self, requests: Sequence[Request]) -> None:
        """Bring each slot to its request's base, pixel by pixel or anew, whichever is cheaper."""
        network = self._network
        fresh: dict[int, Pixels] = {}
        moves: dict[int, list[tuple[int, Colour]]] = {}
        for slot, clean, _, candidates, _ in requests:
            old, new = self._bases.get(slot), dict(candidates.base)
            if old is not None and old.clean is clean:
                steps = _difference(clean, old.edit, new)
                cheap = len(steps) * network.move_cost <= network.fill_cost
                if cheap and old.moves + len(steps) <= _MOVES_PER_FILL:
                    self._bases[slot] = _Base(clean, new, old.moves + len(steps))
                    moves[slot] = steps
                    continue
            self._bases[slot] = _Base(clean, new)
            fresh[slot] = apply_edit(clean, new)

        slots = list(fresh)
        for start in range(0, len(slots), network.fill_size):
            part = slots[start : start + network.fill_size]
            network.fill(part, self._backend.to_tensor(np.stack([fresh[slot] for slot in part])))
        # The cones of one image's pixels may overlap, so it moves one pixel at a time.
        while moves := {slot: steps for slot, steps in moves.items() if steps}:
            positions, colours = zip(*(steps.pop() for steps in moves.values()), strict=True)
            arrays = np.array(list(moves)), np.array(positions), np.array(colours)
            for batch in self._batches(*arrays, requests[0].clean.shape[1]):
                network.move(*batch)


def _difference(clean: Pixels, old: Edit, new: Edit) -> list[tuple[int, Colour]]:
    restored = [(position, colour_at(clean, position)) for position in old if position not in new]
    return restored + [item for item in new.items() if old.get(item[0]) != item[1]]
