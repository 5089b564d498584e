"""The set-up that explains the paper's figures. It is wrong on purpose, and lives here alone.

The attack keeps its image within 0..1 of the model's units, which is a sliver of their range.
"""

from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

import pixelaudit as pa
from pixelaudit.core.arrays import Floats, Ints, Pixels, to_bytes
from pixelaudit.core.spaces import Space
from pixelaudit.graph.bfloat16 import has_bfloat16

if TYPE_CHECKING:
    from pixelaudit.models.torch_module import TorchBackend


def clipped_steps(
    backend: "TorchBackend", space: Space, clean: Pixels, classes: Ints, is_targeted: bool,
    eps: float, step: float, steps: int,
) -> Floats:  # fmt: skip
    """FGSM or PGD, away from `classes` or towards them. Returns unrounded grey levels."""
    device = backend.like.device
    zero, unit = (torch.from_numpy(v).to(device) for v in space.constants(3, np.float64))
    start = values = (torch.from_numpy(clean).to(device) - zero) / unit
    for _ in range(steps):
        slope = _slope(backend, (values * unit + zero).to(backend.like.dtype), classes)
        moved = (values + step * slope.sign() * (-1 if is_targeted else 1)).clamp(0, 1)
        values = start + (moved - start).clamp(-eps, eps)
    levels: Floats = (values * unit + zero).numpy(force=True)
    return levels


@torch.enable_grad()
def _slope(backend: "TorchBackend", images: Tensor, classes: Ints) -> Tensor:
    rough = torch.autocast(images.device.type, torch.bfloat16, has_bfloat16(images.device))
    with backend.evaluating(), rough:
        logits = backend.forward(images.requires_grad_().permute(0, 3, 1, 2)).float()
    loss = functional.cross_entropy(logits, torch.from_numpy(classes).to(images.device))
    return torch.autograd.grad(loss, images)[0]


class Sliver(torch.nn.Module):
    """The model as such an attack sees it: black to white is 0..1 of the model's units."""

    def __init__(self, backend: "TorchBackend", space: Space) -> None:
        super().__init__()
        self.module, self._backend, self._space = backend.module, backend, space
        self._zero, self._unit = (
            backend.like.new_tensor(v).view(3, 1, 1) for v in space.constants(3)
        )

    def forward(self, images: Tensor) -> Tensor:
        return self._backend.forward(images * self._unit + self._zero)

    def as_model(self) -> pa.Model:
        return pa.load_model(self, channels=3)

    def squeezed(self, clean: Pixels) -> Pixels:
        """An image that is clipped to the sliver, as this model takes it."""
        return to_bytes(255 * self._space.from_levels(clean).clip(0, 1))

    def levels(self, image: Pixels) -> Floats:
        zero, unit = self._space.constants(3, np.float64)
        levels: Floats = image / 255 * unit + zero
        return levels
