"""Muon for the matrices and Adam for the rest, on one schedule."""

from typing import Any

import torch

from pixelaudit.training.muon import Muon

_WARM_UP = 0.03


class Optimisers:
    """Each rate rises briefly to the one that it was given, and then falls to zero."""

    def __init__(self, muon: Muon, rest: list[dict[str, Any]], steps: int) -> None:
        self._all = [muon, torch.optim.Adam(rest or [{"params": []}], betas=(0.9, 0.99))]
        self._steps = steps
        for group in (group for optimiser in self._all for group in optimiser.param_groups):
            group["peak"] = group["lr"]

    def step(self, number: int) -> None:
        share = (number + 0.5) / self._steps
        for optimiser in self._all:
            for group in optimiser.param_groups:
                group["lr"] = group["peak"] * min(share / _WARM_UP, (1 - share) / (1 - _WARM_UP))
            optimiser.step()

    def states(self) -> list[dict[str, Any]]:
        return [optimiser.state_dict() for optimiser in self._all]

    def load(self, states: list[dict[str, Any]]) -> None:
        for optimiser, state in zip(self._all, states, strict=True):
            optimiser.load_state_dict(state)
