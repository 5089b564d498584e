"""Keeps a failure of the model to the images that cause it."""

import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from pixelaudit.core.arrays import Pixels
from pixelaudit.core.errors import ModelError
from pixelaudit.models import Model

Question = TypeVar("Question")
Answer = TypeVar("Answer")

_SECONDS_BETWEEN_CHECKS = 60


class ModelDownError(Exception):
    """Not a `ModelError`, so that nothing on the way out takes it for one image's failure."""


class Watch:
    """Stops a run whose model is down: a dead server would take hours to fail on every image."""

    def __init__(self, model: Model, known_good: Pixels) -> None:
        self._model, self._known_good = model, known_good
        self._failing_since: float | None = None

    def note_failure(self) -> None:
        if self._failing_since is None:
            self._failing_since = time.monotonic()
        if time.monotonic() - self._failing_since >= _SECONDS_BETWEEN_CHECKS:
            self._failing_since = None
            try:
                self._model.logits(self._known_good[None])
            except ModelError as error:
                raise ModelDownError(str(error)) from error

    def ask(
        self, call: Callable[[Sequence[Question]], Sequence[Answer]], questions: Sequence[Question]
    ) -> list[Answer | ModelError]:
        """All at once; after a failure in halves, until those that fail stand alone."""
        try:
            return list(call(questions)) if questions else []
        except ModelError as error:
            # Its traceback would keep the failed batch in memory.
            failure = ModelError(str(error))
        self.note_failure()
        if len(questions) == 1:
            return [failure]
        middle = len(questions) // 2
        return self.ask(call, questions[:middle]) + self.ask(call, questions[middle:])
