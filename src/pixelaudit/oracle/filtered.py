"""Scores edits with a defence in front of the model's fast scorer."""

import numpy as np
import torch
from torch import Tensor

from pixelaudit.core.arrays import Ints, Pixels
from pixelaudit.core.filter import Filter
from pixelaudit.oracle.criterion import Criterion
from pixelaudit.oracle.edits import Edits, EditScorer

_NUMBERS_AT_ONCE = 2**22
# A call of the filter for each candidate pays once it spares this many pixels.
_WORTH_A_CALL = 4096


class FilteredScorer:
    """A filter often undoes a pixel, or leaves one changed: that costs nothing, or only a cone."""

    def __init__(self, bare: EditScorer, defence: Filter) -> None:
        self._bare, self._defence = bare, defence
        # Each slot's base image, that image filtered, and its logits once they are known.
        self._bases = self._filtered = torch.empty(0)
        self._logits: dict[int, Tensor] = {}

    def load(self, slots: Tensor, images: Tensor, logits: Tensor) -> None:
        self._bare.load(slots, self._filter(images), logits)
        for slot in slots.tolist():
            self._logits.pop(slot, None)

    def score(self, edits: Edits, criterion: Criterion) -> Tensor:
        slots, places = torch.unique_consecutive(edits.slots, return_inverse=True)
        logits = self._rebase(edits.bases, slots, criterion)[places]
        side = self._window(edits)
        step = max(_NUMBERS_AT_ONCE // (3 * side**2 if side else edits.bases[0].numel()), 1)
        step = step - step % 8 or step  # a cone fills up its batches to a multiple of that
        for start in range(0, len(logits), step):
            part = edits.part(slice(start, start + step))
            seen = self._around(part, side) if side else self._whole(part)
            before = self._filtered.flatten(1, 2)[part.slots[:, None], seen.positions]
            differs = (seen.colours != before).any(2)
            counts = differs.sum(1)
            for is_chosen in (counts == 1, counts > 1):
                if len(rows := is_chosen.nonzero()[:, 0]):
                    # Unchanged positions fill up the rows that have fewer.
                    order = differs[rows].byte().topk(int(counts[rows].max())).indices
                    chosen = rows[:, None], order
                    changes = seen.slots[rows], seen.positions[chosen], seen.colours[chosen]
                    logits[start + rows] = self._bare.score(Edits(seen.bases, *changes), criterion)
        return logits

    def _rebase(self, bases: Tensor, slots: Tensor, criterion: Criterion) -> Tensor:
        """Filters the bases that have changed, and returns the logits of those in `slots`."""
        if self._bases.shape != bases.shape:
            with torch.inference_mode(False):  # later attacks may write to them outside that mode
                self._bases, self._filtered, self._logits = bases.clone(), self._filter(bases), {}
        is_changed = (bases[slots] != self._bases[slots]).flatten(1).any(1)
        is_unknown = is_changed.new_tensor([slot not in self._logits for slot in slots.tolist()])
        if len(new := slots[is_changed | is_unknown]):
            self._filtered[new] = self._filter(bases[new])
            logits = self._bare.score(Edits.none(self._filtered, new), criterion)
            self._bases[new] = bases[new]
            self._logits.update(zip(new.tolist(), logits, strict=True))
        return torch.stack([self._logits[slot] for slot in slots.tolist()])

    def _filter(self, images: Tensor) -> Tensor:
        return torch.from_numpy(self._defence(images.numpy(force=True))).to(images.device)

    def _window(self, edits: Edits) -> int | None:
        """The side of all that a candidate can alter, if filtering only that much is faster."""
        reach, (_, height, width, _) = self._defence.reach, edits.bases.shape
        if reach is None or edits.positions.shape[1] > 1:
            return None
        spared = height * width - (4 * reach + self._defence.block) ** 2
        return 2 * reach + 1 if spared >= _WORTH_A_CALL and 2 * reach < min(height, width) else None

    def _whole(self, edits: Edits) -> Edits:
        """Each candidate once it is filtered, as an edit of every pixel of its filtered base."""
        colours = self._filter(edits.render()).flatten(1, 2)
        positions = torch.arange(colours.shape[1], device=colours.device).expand(colours.shape[:2])
        return Edits(self._filtered, edits.slots, positions, colours)

    def _around(self, edits: Edits, side: int) -> Edits:
        """The same, as an edit of the window that its pixel reaches."""
        bases, slots, positions, edited = (tensor.numpy(force=True) for tensor in edits)
        (_, height, width, channels), reach, block = bases.shape, side // 2, self._defence.block
        pixels = np.column_stack(np.divmod(positions[:, 0], width))
        corners = (pixels - reach).clip(0, [height - side, width - side])
        # The window is cut out with a margin, which takes the errors of the cut.
        starts = (corners - reach).clip(0) // block * block
        ends = -(-(corners + side + reach) // block) * block
        colours: Pixels = np.empty((len(slots), side, side, channels), np.uint8)
        for row, (start, end) in enumerate(zip(starts, ends, strict=True)):
            patch = bases[slots[row], start[0] : end[0], start[1] : end[1]].copy()
            patch[*(pixels[row] - start)] = edited[row, 0]
            top, left = corners[row] - start
            colours[row] = self._defence(patch[None])[0, top : top + side, left : left + side]
        offsets = (np.arange(side)[:, None] * width + np.arange(side)).ravel()
        places: Ints = (corners @ [width, 1])[:, None] + offsets
        window = (torch.from_numpy(a).to(edits.slots.device) for a in (places, colours))
        return Edits(self._filtered, edits.slots, next(window), next(window).flatten(1, 2))
