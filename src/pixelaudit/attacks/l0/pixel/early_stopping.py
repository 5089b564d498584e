"""Decides when an image is too far from being fooled to be worth more queries."""

import torch
from torch import Tensor

from pixelaudit.attacks.l0.pixel import constants as c


class EarlyStopping:
    def __init__(self, images: Tensor, queries: int) -> None:
        """`queries` is how many the search is meant to take at most."""
        count, height, width, channels = images.shape
        corners = height * width * 2**channels
        self._least = max(c.LEAST_EFFORT, c.ALL_CORNERS * corners if corners <= queries else 0)
        # What a query is worth, beside one in the usual search of a 32x32 image.
        self._worth = (
            min(1, c.USUAL_QUERIES / queries) / max(1, height * width / 1024) ** c.EFFORT_POWER
        )
        self._start, self._closest, self._effort, self._seen, self._silent = torch.zeros(
            5, count, device=images.device
        )

    def reset(self, rows: Tensor, margins: Tensor) -> None:
        self._start[rows] = margins.float()
        self._seen[rows] = self._silent[rows] = 0
        self.renew(rows)

    def renew(self, rows: Tensor) -> None:
        self._closest[rows], self._effort[rows] = self._start[rows], 0

    def observe(self, margins: Tensor, gains: Tensor, effort: float = 1) -> None:
        is_asked = margins < torch.inf
        self._closest = self._closest.minimum(margins.amin(1).float())
        self._effort += effort * is_asked.sum(1)
        self._seen += is_asked.sum(1)
        self._silent += (is_asked & (gains == 0)).sum(1)

    def is_past_its_time(self) -> Tensor:
        """Only a near miss is worth more than the usual queries."""
        seen = self._seen + c.PROBES_PER_ROUND / 2
        are_past = [(seen >= n) & (self._closest > near * self._start) for n, near in c.NEAR_MISSES]
        return torch.stack(are_past).any(0)

    def is_hopeless(self, pixels: Tensor) -> Tensor:
        effort = self._effort * self._worth / pixels**c.EFFORT_POWER
        hoped = (self._start - self._closest) * (1 + c.HOPE / effort)
        # If most pixels do nothing, that says nothing of the few that might.
        is_informed = (self._effort >= self._least) & (self._silent <= self._seen / 2)
        return torch.logical_and(is_informed, hoped < self._start)
