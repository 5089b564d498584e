"""Muon (Jordan et al.): each step turns a layer's weights equally far in every direction.

PyTorch's own takes no convolutions, and works in bfloat16, which many CPUs only emulate.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_MOMENTUM = 0.8
# Directions weaker than this share of the mean are mostly noise, and are not raised in full.
_FLOOR = 1e-4


class Muon(torch.optim.Optimizer):
    """`lr` is the length of a step, as a share of the weights' own.

    With `resize`, each layer is kept at a standard length: batch norm must follow it.
    """

    def __init__(self, weights: Iterable[Any], lr: float, resize: bool) -> None:
        super().__init__(weights, {"lr": lr})
        self._resize = resize

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                state = self.state[weight]
                mean = state.setdefault("mean", torch.zeros_like(weight))
                mean.mul_(_MOMENTUM).add_(weight.grad)
                turn = orthogonal(weight.grad.add(mean, alpha=_MOMENTUM).flatten(1))
                length = len(weight) ** 0.5 if self._resize else weight.norm()
                if self._resize:
                    weight.mul_(length / weight.norm())
                weight.sub_(turn.view(weight.shape) * (group["lr"] * length / (turn.norm() + 1e-9)))


def orthogonal(matrix: Tensor) -> Tensor:
    """The matrix with all its singular values brought to one."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonal(matrix.T).T.contiguous()
    powers, directions = torch.linalg.eigh(matrix @ matrix.T)
    gains = (powers.clamp_min(0) + _FLOOR * powers.mean() + 1e-30).rsqrt()
    whitened: Tensor = (directions * gains) @ directions.T @ matrix
    return whitened
