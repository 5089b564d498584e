"""Scores candidates with a defence in front of the model's fast evaluator."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from pixelaudit.core.arrays import Floats, Ints, Pixels
from pixelaudit.core.asks import Evaluator, Request
from pixelaudit.core.edits import Candidates, Edit, apply_edit
from pixelaudit.core.filter import Filter

_NUMBERS_AT_ONCE = 2**22


@dataclass
class _Base:
    """A search's base image as the model gets it."""

    clean: Pixels
    edit: Edit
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
        step = max(_NUMBERS_AT_ONCE // (requests[0].clean.size * len(requests)), 1)
        for start in range(0, max(map(len, answers)), step):
            asked: dict[bool, list[tuple[Request, Floats, Ints]]] = {True: [], False: []}
            for request, base, answer in zip(requests, bases, answers, strict=True):
                if len(part := request.candidates[start : start + step]):
                    images = self._defence(part.render(request.clean))
                    for rows, changes in _differences(images, base.filtered):
                        is_one = changes.positions.shape[1] == 1
                        asked[is_one].append((_ask(request, base, changes), answer, start + rows))
            for group in asked.values():
                found = self._scores([ask for ask, _, _ in group])
                for (_, answer, rows), logits in zip(group, found, strict=True):
                    answer[rows] = logits
        return answers

    def _scores(self, asks: Sequence[Request]) -> list[Floats]:
        return self._bare.score(asks) if asks else []

    def _base(self, request: Request) -> _Base:
        base, edit = self._bases.get(request.slot), dict(request.candidates.base)
        if base is None or base.clean is not request.clean or base.edit != edit:
            [filtered] = self._defence(apply_edit(request.clean, edit)[None])
            base = _Base(request.clean, edit, filtered, None if edit else request.logits)
            self._bases[request.slot] = base
        return base


def _ask(request: Request, base: _Base, candidates: Candidates) -> Request:
    return request._replace(clean=base.filtered, candidates=candidates)


def _differences(images: Pixels, base: Pixels) -> Iterator[tuple[Ints, Candidates]]:
    """The images that differ from `base` in one pixel, and then those that differ in more."""
    flat = images.reshape(len(images), -1, base.shape[2])
    differs = (flat != base.reshape(flat.shape[1:])) @ np.ones(base.shape[2], bool)
    counts = differs.sum(axis=1)
    for rows in map(np.flatnonzero, (counts == 1, counts > 1)):
        if len(rows):
            # Unchanged positions fill up the rows that have fewer.
            positions = np.argsort(~differs[rows], axis=1, kind="stable")[:, : counts[rows].max()]
            yield rows, Candidates(positions, flat[rows[:, None], positions], is_distinct=True)
