"""Scores candidates as whole images."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from pixelaudit.core.arrays import Floats, Pixels
from pixelaudit.core.asks import Request, split_like


class DenseEvaluator:
    def __init__(self, logits: Callable[[Pixels], Floats], batch_size: int, slots: int) -> None:
        self._logits, self.batch_size, self.slots = logits, batch_size, slots

    def score(self, requests: Sequence[Request]) -> list[Floats]:
        return split_like(
            requests, np.concatenate(list(map(self._logits, self._batches(requests))))
        )

    def _batches(self, requests: Sequence[Request]) -> Iterator[Pixels]:
        """Renders one batch at a time: a round's images together could fill the memory."""
        parts: list[Pixels] = []
        room = self.batch_size
        for request in requests:
            left = request.candidates
            while len(left):
                parts.append(left[:room].render(request.clean))
                left, room = left[room:], room - len(parts[-1])
                if not room:
                    yield np.concatenate(parts)
                    parts, room = [], self.batch_size
        if parts:
            yield np.concatenate(parts)
