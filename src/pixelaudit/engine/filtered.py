"""Scores candidates with a defence in front of the model's fast evaluator."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from pixelaudit.core.arrays import Floats, Ints, Pixels
from pixelaudit.core.asks import Evaluator, Request
from pixelaudit.core.edits import Candidates, Edit, apply_edit
from pixelaudit.core.filter import Filter

_NUMBERS_AT_ONCE = 2**22
# A call of the filter for each candidate pays once it spares this many pixels.
_WORTH_A_CALL = 4096


@dataclass
class _Base:
    """A search's base image as the model gets it."""

    clean: Pixels
    edit: Edit
    edited: Pixels
    filtered: Pixels
    logits: Floats | None


class FilteredEvaluator:
    """A filter often undoes a pixel, or leaves one changed: that costs nothing, or only a cone."""

    def __init__(self, bare: Evaluator, defence: Filter) -> None:
        self._bare, self._defence = bare, defence
        self.slots, self.batch_size = bare.slots, bare.batch_size
        self._bases: dict[int, _Base] = {}

    def score(self, requests: Sequence[Request]) -> list[Floats]:
        bases = [self._base(request) for request in requests]
        unknown = [
            (r, base) for r, base in zip(requests, bases, strict=True) if base.logits is None
        ]
        asks = [_ask(request, base, Candidates.of({}, base.filtered)) for request, base in unknown]
        for (_, base), [logits] in zip(unknown, self._scores(asks), strict=True):
            base.logits = logits
        answers = [
            np.tile(np.asarray(base.logits), (len(request.candidates), 1))
            for request, base in zip(requests, bases, strict=True)
        ]
        # A part of every request at a time, so that large images do not fill the memory.
        side, size = self._window(requests), requests[0].clean.size
        step = max(_NUMBERS_AT_ONCE // ((3 * side**2 if side else size) * len(requests)), 1)
        for start in range(0, max(map(len, answers)), step):
            asked: dict[bool, list[tuple[Request, Floats, Ints]]] = {True: [], False: []}
            for request, base, answer in zip(requests, bases, answers, strict=True):
                if len(part := request.candidates[start : start + step]):
                    seen = self._around(part, base, side) if side else self._whole(part, base)
                    for rows, changes in _differences(*seen, base.filtered):
                        is_one = changes.positions.shape[1] == 1
                        asked[is_one].append((_ask(request, base, changes), answer, start + rows))
            for group in asked.values():
                found = self._scores([ask for ask, _, _ in group])
                for (_, answer, rows), logits in zip(group, found, strict=True):
                    answer[rows] = logits
        return answers

    def _window(self, requests: Sequence[Request]) -> int | None:
        """The side of all that a candidate can alter, if filtering only that much is faster."""
        reach, (height, width, _) = self._defence.reach, requests[0].clean.shape
        if reach is None or any(r.candidates.positions.shape[1] > 1 for r in requests):
            return None
        spared = height * width - (4 * reach + self._defence.block) ** 2
        return 2 * reach + 1 if spared >= _WORTH_A_CALL and 2 * reach < min(height, width) else None

    def _whole(self, candidates: Candidates, base: _Base) -> tuple[Ints, Pixels]:
        images = self._defence(candidates.render(base.clean))
        colours = images.reshape(len(images), -1, images.shape[3])
        return np.broadcast_to(np.arange(colours.shape[1]), colours.shape[:2]), colours

    def _around(self, candidates: Candidates, base: _Base, side: int) -> tuple[Ints, Pixels]:
        """Each candidate's window: its positions, and their filtered colours."""
        (height, width, channels), reach, block = base.edited.shape, side // 2, self._defence.block
        pixels = np.column_stack(np.divmod(candidates.positions[:, 0], width))
        corners = (pixels - reach).clip(0, [height - side, width - side])
        # The window is cut out with a margin, which takes the errors of the cut.
        starts = (corners - reach).clip(0) // block * block
        ends = -(-(corners + side + reach) // block) * block
        colours = np.empty((len(candidates), side, side, channels), np.uint8)
        for row, (start, end) in enumerate(zip(starts, ends, strict=True)):
            patch = base.edited[start[0] : end[0], start[1] : end[1]].copy()
            patch[*(pixels[row] - start)] = candidates.colours[row, 0]
            top, left = corners[row] - start
            colours[row] = self._defence(patch[None])[0, top : top + side, left : left + side]
        offsets = (np.arange(side)[:, None] * width + np.arange(side)).ravel()
        return (corners @ [width, 1])[:, None] + offsets, colours.reshape(-1, side**2, channels)

    def _scores(self, asks: Sequence[Request]) -> list[Floats]:
        return self._bare.score(asks) if asks else []

    def _base(self, request: Request) -> _Base:
        base, edit = self._bases.get(request.slot), dict(request.candidates.base)
        if base is None or base.clean is not request.clean or base.edit != edit:
            edited, logits = apply_edit(request.clean, edit), None if edit else request.logits
            base = _Base(request.clean, edit, edited, self._defence(edited[None])[0], logits)
            self._bases[request.slot] = base
        return base


def _ask(request: Request, base: _Base, candidates: Candidates) -> Request:
    return request._replace(clean=base.filtered, candidates=candidates)


def _differences(places: Ints, colours: Pixels, base: Pixels) -> Iterator[tuple[Ints, Candidates]]:
    """The candidates that differ from `base` in one pixel, and then those that differ in more."""
    flat = base.reshape(-1, base.shape[2])
    before = flat if places.shape[1] == len(flat) else flat[places]
    differs = (colours != before) @ np.ones(base.shape[2], bool)
    counts = differs.sum(axis=1)
    for rows in map(np.flatnonzero, (counts == 1, counts > 1)):
        if len(rows):
            # Unchanged positions fill up the rows that have fewer.
            order = np.argsort(~differs[rows], axis=1, kind="stable")[:, : counts[rows].max()]
            chosen = rows[:, None], order
            yield rows, Candidates(places[chosen], colours[chosen], is_distinct=True)
