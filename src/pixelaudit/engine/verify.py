"""The only judge of success."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from pixelaudit.core.arrays import Floats, Pixels
from pixelaudit.core.errors import ModelError
from pixelaudit.core.goal import Goal, softmax
from pixelaudit.core.outcome import Example
from pixelaudit.core.threat import Norms, ThreatModel
from pixelaudit.engine.probes import probe_pair
from pixelaudit.engine.selfcheck import agrees
from pixelaudit.models import Model

# A batch moves float32 logits by about a millionth of the largest.
_CLOSE_CALL = 1e-3
_DRAWS, _MISSES_ALLOWED = 20, 2


class Claim(NamedTuple):
    clean: Pixels
    image: Pixels
    goal: Goal


class Verdict(NamedTuple):
    example: Example | None
    margin: float


@dataclass(frozen=True)
class Judge:
    """The user's own model. Its answer for an image is the one that it gives to that image alone.

    `together` is a batched call of it. The closest call of each batch is asked alone as well,
    to see that the two agree, and so is any that is very close. A random model is asked many times.
    """

    model: Model
    batch_size: int = 1
    together: Callable[[Pixels], Floats] | None = None

    def logits(self, images: Sequence[Pixels]) -> list[Floats]:
        if self.model.is_random:
            return [_usual(self._draws(image)) for image in images]
        rows: list[Floats] = []
        for start in range(0, len(images), self.batch_size):
            rows += self._batch(images[start : start + self.batch_size])
        return rows

    def _batch(self, images: Sequence[Pixels]) -> list[Floats]:
        if self.together is None or len(images) == 1 or not self.model.ignores_its_batch:
            return list(map(self._alone, images))
        logits = self.together(np.stack(images))
        second, first = np.partition(logits, -2, axis=1)[:, -2:].T
        closest = int(np.argmin(first - second))
        if not agrees(logits[closest, None], self._alone(images[closest])[None]):
            return list(map(self._alone, images))
        is_clear = first - second > _CLOSE_CALL * np.maximum(np.abs(first), 1)
        return [
            row if clear else self._alone(image)
            for row, clear, image in zip(logits, is_clear, images, strict=True)
        ]

    def _draws(self, image: Pixels) -> Floats:
        return np.stack([self._alone(image) for _ in range(_DRAWS)])

    def _nearly_worst(self, claim: Claim) -> Floats:
        """The draw that decides: a random model must be fooled in all but a few."""
        misses = 0
        draws: list[Floats] = []
        while len(draws) < _DRAWS and misses <= _MISSES_ALLOWED:
            draws.append(self._alone(claim.image))
            misses += not claim.goal.margin(draws[-1]) < 0
        order = np.argsort(claim.goal.margin(np.stack(draws)))
        return draws[int(order[-1 - _MISSES_ALLOWED])]

    def verify(self, claims: Sequence[Claim], budget: ThreatModel) -> list[Verdict]:
        """An example is an 8-bit image, within the budget, that reaches its goal."""
        verdicts = []
        if self.model.is_random:
            answers = list(map(self._nearly_worst, claims))
        else:
            answers = self.logits([claim.image for claim in claims])
        for claim, logits in zip(claims, answers, strict=True):
            margin, example = float(claim.goal.margin(logits)), None
            size = Norms.between(claim.clean, claim.image) if margin < 0 else None
            if size and size.pixels and budget.admits(size):
                prediction = int(np.argmax(logits))
                confidence = float(softmax(logits)[prediction])
                example = Example(prediction, confidence, size, claim.image, claim.clean)
            verdicts.append(Verdict(example, margin))
        return verdicts

    def _alone(self, image: Pixels) -> Floats:
        logits: Floats = self.model.logits(image[None])[0]
        return logits


def _usual(draws: Floats) -> Floats:
    """A middling draw among those that give the commonest answer."""
    answers = draws.argmax(axis=1)
    alike = draws[answers == (answer := np.bincount(answers).argmax())]
    usual: Floats = alike[np.argsort(Goal(int(answer)).margin(alike))[len(alike) // 2]]
    return usual


def fastest_judge(model: Model, image: Pixels, batch_size: int) -> Judge:
    """With the fastest batched call that gives two images the scores that each gets alone."""
    probes = probe_pair(image)
    alone = np.concatenate([model.logits(probe[None]) for probe in probes])
    backends = [getattr(model.backend, "channels_last", None), model.backend]
    for call in (replace(model, backend=backend).logits for backend in backends if backend):
        with suppress(ModelError):
            if agrees(call(probes), alone):
                return Judge(model, batch_size, call)
    return Judge(model)
