"""What a search can ask about the model, and who answers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np

from pixelaudit.core.arrays import Floats, Pixels
from pixelaudit.core.edits import Candidates, Edit
from pixelaudit.core.goal import Goal


@dataclass(frozen=True, eq=False)
class SlopeAt:
    """Asks for the logits of one edited image, and the gradient of its margin."""

    edit: Edit
    goal: Goal


class Slope(NamedTuple):
    logits: Floats  # (classes,)
    gradient: Floats  # (positions, channels), for each grey level


Ask: TypeAlias = Candidates | SlopeAt


class Request(NamedTuple):
    """`slot` stays with one search while it runs, so an evaluator can keep things there."""

    slot: int
    clean: Pixels
    logits: Floats  # of the clean image
    candidates: Candidates
    goal: Goal


class Evaluator(Protocol):
    slots: int  # how many searches it can serve at once
    batch_size: int

    def score(self, requests: Sequence[Request]) -> list[Floats]:
        """The logits of each request's candidates."""
        ...


def split_like(requests: Sequence[Request], logits: Floats) -> list[Floats]:
    """Hand the rows of merged requests back to their owners."""
    return np.split(logits, np.cumsum([len(request.candidates) for request in requests])[:-1])
