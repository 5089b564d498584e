"""Fine-tunes a model on adversarial examples, a step at a time."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pixelaudit.attacks import Attack
from pixelaudit.cone.bfloat16 import has_bfloat16
from pixelaudit.cone.gradients import as_logits
from pixelaudit.core.errors import ModelError
from pixelaudit.engine.evaluators import batch_of
from pixelaudit.models import Model
from pixelaudit.models.torch_module import TorchBackend
from pixelaudit.training.batches import Batches, rate_at
from pixelaudit.training.examples import with_faint_change, with_pixels
from pixelaudit.training.material import Material

BATCH = 64
# Each tensor's step, as a share of its own size: a stranger's weights may be on any scale.
_RELATIVE_RATE, _SMALLEST_SIZE = 0.006, 0.01
# How hard the scores of a few-pixel example are tied to those of its clean image.
_TIE = 1.0


class Hardener:
    """The model stays in evaluation mode, so its batch norm statistics are kept."""

    def __init__(
        self, model: Model, attack: Attack, lessons: Material, steps: int, seed: int
    ) -> None:
        assert isinstance(model.backend, TorchBackend)
        self._backend, self._kind = model.backend, model.output or "logits"
        self._attack, self.steps = attack, steps
        self._batches = Batches(lessons, BATCH, seed, mirror=False)  # a mirror may change a class
        self._chunk = batch_of(lessons.images[0], 2**22 if self._backend.like.is_cuda else 2**15)
        self._is_rough = has_bfloat16(self._backend.like.device)
        self._weights = [w for w in self._backend.module.parameters() if w.is_floating_point()]
        groups = [
            {"params": [weight.requires_grad_()], "peak": _RELATIVE_RATE * _size(weight)}
            for weight in self._weights
        ]
        self._optimiser = torch.optim.Adam(groups, betas=(0.9, 0.99))

    def step(self, number: int) -> float:
        pixels, classes, rng = self._batches.at(number)
        images = torch.from_numpy(pixels).to(self._backend.like.device).float()
        labels = torch.from_numpy(classes).to(images.device)
        self._optimiser.zero_grad()
        with self._backend.evaluating():
            parts = zip(*(torch.split(t, self._chunk) for t in (images, labels)), strict=True)
            loss = sum(self._learn(part.clone(), truth, rng) for part, truth in parts)
        if not np.isfinite(loss):
            raise ModelError("its loss became NaN or infinite in training")
        for group in self._optimiser.param_groups:
            group["lr"] = group["peak"] * rate_at(number, self.steps)
        self._optimiser.step()
        return loss / len(images)

    def _learn(self, images: Tensor, labels: Tensor, rng: np.random.Generator) -> float:
        """From the clean images and from their examples."""
        clean = self._logits(images.requires_grad_())
        clean_loss = functional.cross_entropy(clean, labels, reduction="sum")
        clean_loss.backward()  # type: ignore[no-untyped-call]
        slopes, images = images.grad, images.detach()
        if self._attack.budget.norm == "pixels":
            slopes = torch.zeros_like(images) if slopes is None else slopes.nan_to_num()
            pixels = int(self._attack.budget.limit or 1)
            changed = self._logits(with_pixels(images, slopes, pixels, rng))
            moves = changed - clean.detach()
            tie = _TIE * (moves - moves.mean(1, keepdim=True)).square().mean(1).sum()
            loss = functional.cross_entropy(changed, labels, reduction="sum") + tie
        else:
            faint = with_faint_change(images, partial(self._slopes, labels), self._attack, rng)
            loss = functional.cross_entropy(self._logits(faint), labels, reduction="sum")
        loss.backward()  # type: ignore[no-untyped-call]
        return loss.item()

    def _slopes(self, labels: Tensor, images: Tensor) -> Tensor:
        loss = functional.cross_entropy(self._logits(images.requires_grad_()), labels)
        return torch.autograd.grad(loss, images)[0]

    def _logits(self, images: Tensor) -> Tensor:
        planes = images.permute(0, 3, 1, 2)
        if self._is_rough:
            try:
                with torch.autocast(planes.device.type, torch.bfloat16):
                    return self._scores(planes)
            except RuntimeError:  # some call has no bfloat16 form, or needs planes laid out in turn
                self._is_rough = False
        return self._scores(planes.contiguous())

    def _scores(self, planes: Tensor) -> Tensor:
        raw = self._backend.forward(planes.to(self._backend.like.dtype))
        return as_logits(raw.reshape(len(planes), -1).float(), self._kind)

    def state_dict(self) -> dict[str, Any]:
        module = self._backend.module
        return {"network": module.state_dict(), "optimiser": self._optimiser.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._backend.module.load_state_dict(state["network"])
        self._optimiser.load_state_dict(state["optimiser"])


def _size(weight: Tensor) -> float:
    return max(weight.detach().float().square().mean().sqrt().item(), _SMALLEST_SIZE)
