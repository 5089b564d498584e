"""Calls of a model that shrink their batch when memory runs out."""

import logging
import re
import sys
from collections.abc import Callable
from typing import TypeVar

from pixelaudit.core.errors import ModelError, one_line

Answer = TypeVar("Answer")

# PyTorch on a CPU and onnxruntime say so only in words.
_NO_MEMORY = re.compile(
    r"out ?of ?memory|(can't|cannot|failed to) allocate memory|bad.alloc|ALLOC_FAILED", re.I
)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or bool(_NO_MEMORY.search(one_line(error)))


class Room:
    """Remembers the largest batch that may still fit. Any other failure is a `ModelError`."""

    def __init__(self) -> None:
        self.most = self._before = sys.maxsize

    def fit(self, call: Callable[[slice], Answer], count: int) -> list[Answer]:
        """The answers for consecutive parts of `count` rows: one part, until memory runs out."""
        answers, start = [], 0
        while start < count:
            size = min(self.most, count - start)
            try:
                answers.append(call(slice(start, start + size)))
                start, self._before = start + size, self.most
            except Exception as error:
                self.shrink(error, size)
        return answers

    def shrink(self, error: Exception, size: int, least: int = 1) -> None:
        """Halves the batch after a call with `size` rows failed, or raises if that cannot help."""
        if isinstance(error, ModelError):
            raise error
        if size <= least or not is_out_of_memory(error):
            self.most = self._before  # the batch was not the cause
            raise ModelError(one_line(error)) from error
        self.most = max(size // 2, least)
        logging.getLogger("pixelaudit").warning(
            "Out of memory with a batch of %d: going on with %d.", size, self.most
        )
