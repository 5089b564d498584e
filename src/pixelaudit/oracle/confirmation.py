"""The user's own model, which has the last word on clean images and examples alike."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from pixelaudit.core.arrays import Floats, Pixels
from pixelaudit.core.errors import ModelError
from pixelaudit.core.logits import TOLERANCE, disagreement
from pixelaudit.models import Model
from pixelaudit.oracle.probes import probe_pair

# A batch moves float32 logits by about a millionth of the largest.
_CLOSE_CALL = 1e-3
_DRAWS, _MISSES_ALLOWED = 20, 2


@dataclass(frozen=True)
class Judge:
    """Its answer for an image is the one that the model gives to that image alone.

    `together` is a batched call of it. The closest call of each batch is asked alone as well, to
    see that the two agree, and so is any that is very close. A random model is asked many times.
    """

    model: Model
    batch_size: int = 1
    together: Callable[[Pixels], Floats] | None = None

    @property
    def may_overrule(self) -> bool:
        """Whether it may take for a success what the model's own scores do not."""
        return False

    def logits(self, images: Sequence[Pixels]) -> list[Floats]:
        if self.model.is_random:
            return [self._usual(np.stack([self._alone(i) for _ in range(_DRAWS)])) for i in images]
        rows: list[Floats] = []
        for start in range(0, len(images), self.batch_size):
            rows += self._batch(images[start : start + self.batch_size])
        return rows

    def logits_of_claims(
        self, images: Sequence[Pixels], is_success: Callable[[int, Floats], bool]
    ) -> list[Floats]:
        """`is_success` takes an image's place and logits.

        A random model must be fooled in all but a few draws, or one of its misses is returned.
        """
        if not self.model.is_random:
            return self.logits(images)
        return [self._by_vote(image, partial(is_success, i)) for i, image in enumerate(images)]

    def _by_vote(self, image: Pixels, is_success: Callable[[Floats], bool]) -> Floats:
        hits: list[Floats] = []
        misses: list[Floats] = []
        while len(hits) < _DRAWS - _MISSES_ALLOWED and len(misses) <= _MISSES_ALLOWED:
            logits = self._alone(image)
            (hits if is_success(logits) else misses).append(logits)
        return misses[0] if len(misses) > _MISSES_ALLOWED else self._usual(np.stack(hits))

    def _batch(self, images: Sequence[Pixels]) -> list[Floats]:
        if self.together is None or len(images) == 1 or not self.model.ignores_its_batch:
            return list(map(self._alone, images))
        logits = self.together(np.stack(images))
        closeness = self.model.rule.closeness(logits)
        closest = int(np.argmin(closeness))
        if disagreement(logits[closest, None], self._alone(images[closest])[None]) > TOLERANCE:
            return list(map(self._alone, images))
        is_clear = closeness > _CLOSE_CALL
        return [
            row if clear else self._alone(image)
            for row, clear, image in zip(logits, is_clear, images, strict=True)
        ]

    def _alone(self, image: Pixels) -> Floats:
        logits: Floats = self.model.logits(image[None])[0]
        return logits

    def _usual(self, draws: Floats) -> Floats:
        """A middling draw among those that give the commonest answer."""
        rule = self.model.rule
        _, answers = np.unique(rule.chosen(draws), axis=0, return_inverse=True)
        alike = draws[answers == np.bincount(answers).argmax()]
        usual: Floats = alike[np.argsort(rule.closeness(alike))[len(alike) // 2]]
        return usual


def fastest_judge(model: Model, image: Pixels, batch_size: int) -> Judge:
    """With the batch laid out as convolutions like it, if the model takes that."""
    if (channels_last := getattr(model.backend, "channels_last", None)) is not None:
        call, probes = replace(model, backend=channels_last).logits, probe_pair(image)
        with suppress(ModelError):
            if disagreement(call(probes), model.logits(probes)) <= TOLERANCE:
                return Judge(model, batch_size, call)
    return Judge(model, batch_size, model.logits)
