"""What each search of a batch has spent and seen. It stays on the device until the search ends."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from pixelaudit.core.logits import UNDERFLOW_DEPTH
from pixelaudit.oracle.batch import Batch
from pixelaudit.oracle.search import Search


class Tally:
    """Each tensor has a row for each image of the batch."""

    def __init__(self, batch: Batch, are_scores_coarse: bool) -> None:
        self._batch, self._are_scores_coarse = batch, are_scores_coarse
        counts = batch.images.new_zeros(len(batch), dtype=torch.long)
        self.caps, self.queries, self.gradients, self._ties = (counts.clone() for _ in range(4))
        self.saw_nan, self.has_responded = counts.bool(), counts.bool()
        self.closest, self._clean, self._last = (counts.to(batch.logits) for _ in range(3))
        self.history: list[Tensor] = []

    def start(self, rows: Tensor, caps: Tensor) -> None:
        """For the new images in these rows, once the batch has their logits."""
        self.caps[rows] = caps
        self.queries[rows] = self.gradients[rows] = self._ties[rows] = 0
        self.saw_nan[rows] = self.has_responded[rows] = False
        margins = self._batch.criterion.margin(self._batch.logits)[rows]
        self.closest[rows] = self._clean[rows] = self._last[rows] = margins

    def note_scores(self, logits: Tensor, margins: Tensor) -> None:
        """Of candidates (N, Q). What was not asked has the clean logits and an infinite margin."""
        self.has_responded |= (logits != self._batch.logits[:, None]).flatten(1).any(1)
        before = torch.cat([self._last[:, None], margins[:, :-1]], 1)
        self._ties += ((margins == before) & (margins < math.inf)).sum(1)
        self._last = margins[:, 0].where(margins[:, 0] < math.inf, self._last)

    def hand_over(self, rows: Tensor, searches: Sequence[Search]) -> None:
        """To the searches of these rows, which have ended. It takes one transfer for them all."""
        is_coarse = self._batch.is_rival_hidden | self._are_scores_coarse
        counts = self.queries, self.gradients, self._ties
        flags = self.saw_nan, self.has_responded, is_coarse
        columns = *counts, *flags, self.closest, self._clean, *self.history
        table = torch.stack([column.double() for column in columns], 1)[rows].tolist()
        for search, facts in zip(searches, table, strict=True):
            search.queries, search.gradients, search.ties = map(int, facts[:3])
            saw_nan, search.has_responded, search.are_scores_coarse = map(bool, facts[3:6])
            closest, search.clean_margin, *history = facts[6:]
            search.saw_nan |= saw_nan
            # Only a confirmed example can put a margin below zero.
            search.margin = min(search.margin, max(closest, 0))
            search.history = tuple(value for value in history if not math.isnan(value))


def is_rival_hidden(logits: Tensor, is_squashed: bool) -> Tensor:
    """Whether all but the highest score are filled in, or are probabilities of zero."""
    first, second = logits.topk(2).values.T
    are_filled_in: Tensor = (second == logits.amin(1)) & (logits.shape[1] > 2)
    return are_filled_in.logical_or((first - second > UNDERFLOW_DEPTH) & is_squashed)
