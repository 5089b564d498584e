"""Calls that shrink their batch when memory runs out."""

import logging
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from pixelaudit.core.errors import ModelError, one_line

Answer = TypeVar("Answer")

# PyTorch on a CPU and onnxruntime say so only in words.
_NO_MEMORY = re.compile(
    r"out ?of ?memory|(can't|cannot|failed to) allocate memory|bad.alloc|ALLOC_FAILED", re.I
)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or bool(_NO_MEMORY.search(one_line(error)))


@contextmanager
def users_code() -> Iterator[None]:
    """Whatever the user's model raises in here becomes a `ModelError`."""
    try:
        yield
    except Exception as error:
        if isinstance(error, ModelError) or is_out_of_memory(error):
            raise
        raise ModelError(one_line(error)) from error


class Backoff:
    """Remembers the largest batch that may still fit."""

    def __init__(self, batch_size: int = sys.maxsize) -> None:
        self.batch_size = batch_size

    def map(self, call: Callable[[slice], Answer], count: int) -> list[Answer]:
        """The answers for consecutive parts of `count` rows."""
        answers, start, trusted = [], 0, self.batch_size
        while start < count:
            size = min(self.batch_size, count - start)
            try:
                answers.append(call(slice(start, start + size)))
                start, trusted = start + size, self.batch_size
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                if size == 1:
                    self.batch_size = trusted  # the batch was not the cause
                    raise ModelError(one_line(error)) from error
                self.batch_size = size // 2
                logging.getLogger("pixelaudit").warning(
                    "Out of memory with a batch of %d: going on with %d.", size, self.batch_size
                )
        return answers
