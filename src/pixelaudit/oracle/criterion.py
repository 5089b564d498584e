"""What counts as fooling a model, and how far an image is from it."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

TIE = 1e-30  # by how much a tie is won


@dataclass(frozen=True)
class Criterion:
    """Make the model answer anything but each image's label, or else answer its target.

    Logits are (N, classes), or (N, candidates, classes).
    """

    classes: Tensor  # (N,): each image's label, or its target
    is_targeted: bool = False

    def __getitem__(self, rows: Tensor | slice) -> "Criterion":
        return Criterion(self.classes[rows], self.is_targeted)

    def margin(self, logits: Tensor) -> Tensor:
        """How many logits short each is. It is below zero exactly where the criterion is met.

        The model's answer is the first of its highest scores, so a tie may meet it too.
        """
        own = self._own(logits)
        rival, place = logits.scatter(-1, own, -math.inf).max(-1)
        ahead = logits.gather(-1, own)[..., 0] - rival
        is_met = (own[..., 0] < place) == self.is_targeted
        return (-ahead if self.is_targeted else ahead) - TIE * (is_met & (ahead == 0))

    def log_odds(self, logits: Tensor, rivals: Tensor | None = None) -> Tensor:
        """Cross-entropy in a form that never saturates, lower being nearer to success.

        With `rivals` (N,), only that one wrong class counts.
        """
        own = self._own(logits)
        behind = logits - logits.gather(-1, own)
        if rivals is not None:
            return -behind.gather(-1, rivals[:, None])[..., 0]
        odds = torch.logsumexp(behind.scatter(-1, own, -math.inf), -1)
        return odds if self.is_targeted else -odds

    def _own(self, logits: Tensor) -> Tensor:
        return self.classes.view(-1, *[1] * (logits.ndim - 1)).expand(*logits.shape[:-1], 1)
