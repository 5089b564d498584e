"""The only judge of success."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from pixelaudit.core.arrays import Floats, Pixels
from pixelaudit.core.budget import Budget, Size
from pixelaudit.core.errors import ModelError
from pixelaudit.core.goal import Goal, softmax
from pixelaudit.core.outcome import Example
from pixelaudit.engine.probes import probe_pair
from pixelaudit.engine.selfcheck import agrees
from pixelaudit.models import Model

# A batch moves float32 logits by about a millionth of the largest.
_CLOSE_CALL = 1e-3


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

    `together` is a batched call of it that was seen to agree. Close calls are asked again alone.
    """

    model: Model
    batch_size: int = 1
    together: Callable[[Pixels], Floats] | None = None

    def logits(self, images: Sequence[Pixels]) -> list[Floats]:
        rows: list[Floats] = []
        for start in range(0, len(images), self.batch_size):
            part = images[start : start + self.batch_size]
            if self.together is None or len(part) == 1:
                rows += map(self._alone, part)
                continue
            logits = self.together(np.stack(part))
            second, first = np.partition(logits, -2, axis=1)[:, -2:].T
            is_clear = first - second > _CLOSE_CALL * np.maximum(np.abs(first), 1)
            rows += [
                row if clear else self._alone(image)
                for row, clear, image in zip(logits, is_clear, part, strict=True)
            ]
        return rows

    def verify(self, claims: Sequence[Claim], budget: Budget) -> list[Verdict]:
        """An example is an 8-bit image, within the budget, that reaches its goal."""
        verdicts = []
        for claim, logits in zip(claims, self.logits([c.image for c in claims]), strict=True):
            margin, example = float(claim.goal.margin(logits)), None
            size = Size.between(claim.clean, claim.image) if margin < 0 else None
            if size and size.pixels and budget.admits(size):
                prediction = int(np.argmax(logits))
                confidence = float(softmax(logits)[prediction])
                example = Example(prediction, confidence, size, claim.image, claim.clean)
            verdicts.append(Verdict(example, margin))
        return verdicts

    def _alone(self, image: Pixels) -> Floats:
        logits: Floats = self.model.logits(image[None])[0]
        return logits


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
