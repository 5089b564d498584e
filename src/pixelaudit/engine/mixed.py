"""Searches in low precision, and scores again exactly whatever comes close to success."""

from collections.abc import Sequence

import numpy as np

from pixelaudit.core.arrays import Floats, Pixels
from pixelaudit.core.asks import Evaluator, Request
from pixelaudit.core.edits import Candidates, corner_colours
from pixelaudit.core.goal import Goal
from pixelaudit.engine.probes import cloudy_image
from pixelaudit.models import Model

_PROBES = 32
# Rounding may scatter the margins by this share of their real spread: a correlation of 0.99.
_MOST_NOISE = 0.15
_DOUBT_IN_DEVIATIONS = 8


class MixedEvaluator:
    def __init__(self, rough: Evaluator, exact: Evaluator, doubt: float) -> None:
        """Margins below `doubt` are scored again."""
        self._rough, self._exact, self._doubt = rough, exact, doubt
        self.slots, self.batch_size = min(rough.slots, exact.slots), rough.batch_size
        self._offsets: dict[int, tuple[Pixels, Floats]] = {}

    def score(self, requests: Sequence[Request]) -> list[Floats]:
        # Rounded weights shift all of an image's scores alike. Its clean scores show how far.
        new = [r for r in requests if self._offsets.get(r.slot, [None])[0] is not r.clean]
        unchanged = [r._replace(candidates=Candidates.of({}, r.clean)) for r in new]
        for request, logits in zip(new, self._rough.score(unchanged) if new else [], strict=True):
            self._offsets[request.slot] = request.clean, request.logits - logits

        rough = zip(requests, self._rough.score(requests), strict=True)
        answers = {
            request.slot: logits + self._offsets[request.slot][1] for request, logits in rough
        }
        close = {
            r.slot: np.flatnonzero(~(r.goal.margin(answers[r.slot]) >= self._doubt))
            for r in requests
        }
        again = [
            r._replace(candidates=r.candidates[close[r.slot]])
            for r in requests
            if len(close[r.slot])
        ]
        for request, logits in zip(again, self._exact.score(again) if again else [], strict=True):
            answers[request.slot][close[request.slot]] = logits
        return list(answers.values())


def mixed_if_faithful(
    model: Model, shape: tuple[int, ...], rough: Evaluator, exact: Evaluator
) -> MixedEvaluator | None:
    """None unless rounding leaves the ranking of some probes intact.

    They are made on a synthetic image, so that the choice does not hang on the order of the data.
    """
    rng = np.random.default_rng(0)
    image = cloudy_image(shape, rng)
    logits = model.logits(image[None])[0]
    goal = Goal(int(logits.argmax()))
    positions = rng.integers(shape[0] * shape[1], size=(_PROBES, 1))
    probes = Candidates(positions, rng.choice(corner_colours(shape[2]), (_PROBES, 1)))
    request = Request(0, image, logits, probes, goal)
    margins, rounded = (goal.margin(e.score([request])[0]) for e in (exact, rough))
    noise = float(np.std(rounded - margins))
    if not noise < _MOST_NOISE * np.std(margins):
        return None
    return MixedEvaluator(rough, exact, _DOUBT_IN_DEVIATIONS * noise)
