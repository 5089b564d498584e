"""Keeps a failure of the model to the images that cause it."""

import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from pixelaudit.core.arrays import Pixels
from pixelaudit.core.errors import ModelError
from pixelaudit.models import Model
from pixelaudit.models.runtime import ServerDownError

Answer = TypeVar("Answer")

_SECONDS_BETWEEN_CHECKS = 60


class ModelDownError(Exception):
    """Not a `ModelError`, so that nothing on the way out takes it for one image's failure."""


class CircuitBreaker:
    """Stops a run whose model is down: a dead server would take hours to fail on every image."""

    def __init__(self, model: Model, known_good: Pixels) -> None:
        self._model, self._known_good = model, known_good
        self._failing_since: float | None = None

    def in_halves(
        self, call: Callable[[slice], Answer], count: int, start: int = 0
    ) -> list[tuple[slice, Answer | ModelError]]:
        """Asks about `count` images at once; after a failure in halves, until one stands alone."""
        part = slice(start, start + count)
        try:
            return [(part, call(part))] if count else []
        except ModelError as error:
            # Its traceback would keep the failed batch in memory.
            failure, is_unanswered = ModelError(str(error)), isinstance(error, ServerDownError)
        self._note_failure(is_unanswered)
        if count == 1:
            return [(part, failure)]
        half = count // 2
        return self.in_halves(call, half, start) + self.in_halves(call, count - half, start + half)

    def each(
        self, call: Callable[[slice], Sequence[Answer]], count: int
    ) -> list[Answer | ModelError]:
        """The same, for a call that gives an answer for each image."""
        answers: list[Answer | ModelError] = []
        for _, found in self.in_halves(call, count):
            answers += [found] if isinstance(found, ModelError) else found
        return answers

    def _note_failure(self, is_unanswered: bool) -> None:
        if self._failing_since is None:
            self._failing_since = time.monotonic()
        if is_unanswered or time.monotonic() - self._failing_since >= _SECONDS_BETWEEN_CHECKS:
            self._failing_since = None
            try:
                self._model.logits(self._known_good[None])
            except ModelError as error:
                raise ModelDownError(str(error)) from error
