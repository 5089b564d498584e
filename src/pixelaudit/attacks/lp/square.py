"""The Square attack (Andriushchenko et al.): L-inf from scores alone."""

import math
from bisect import bisect_left
from typing import ClassVar, Literal

import torch
from torch import Tensor

from pixelaudit.attacks.base import Access, LpAttack
from pixelaudit.core.threat import in_range, per_image
from pixelaudit.oracle.batch import Batch
from pixelaudit.oracle.oracle import Oracle

_FIRST_AREA = 0.8
# The squares' area halves after each of these shares of the queries.
_HALVINGS = (0.001, 0.005, 0.02, 0.05, 0.1, 0.2, 0.4, 0.6, 0.8)


class Square(LpAttack):
    """Starts from stripes, and keeps each random square of one colour that lowers the loss."""

    name: ClassVar[str] = "square"
    access: ClassVar[Access] = "scores"

    norm: Literal["linf"] = "linf"

    def run(self, oracle: Oracle, batch: Batch) -> None:
        clean, radius, random = batch.clean, batch.threat_model.radius, batch.random
        _, height, width, channels = clean.shape

        def loss_at(delta: Tensor) -> Tensor:
            logits, margin = oracle.scores(delta)
            return batch.criterion.log_odds(logits) if batch.criterion.is_targeted else margin

        def random_band(length: int, side: int) -> Tensor:
            offsets = torch.arange(length, device=clean.device) - random.integers(
                length - side + 1, 1
            )
            return (offsets >= 0) & (offsets < side)

        delta = in_range((2 * random.integers(2, 1, width, channels) - 1) * radius, clean)
        lowest = loss_at(delta)
        for query in range(1, oracle.query_cap):
            area = _FIRST_AREA / 2 ** bisect_left(_HALVINGS, query / oracle.query_cap)
            side = min(max(round(math.sqrt(area * height * width)), 1), height, width)
            square = random_band(height, side)[:, :, None] & random_band(width, side)[:, None]
            colour = (2 * random.integers(2, 1, 1, channels) - 1) * radius
            tried = in_range(colour, clean).where(square[..., None], delta)
            loss = loss_at(tried)
            delta, lowest = tried.where(per_image(loss < lowest), delta), lowest.minimum(loss)
