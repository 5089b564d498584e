"""Gradients of the margin with respect to the pixels."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from pixelaudit.core.arrays import Pixels
from pixelaudit.core.asks import Slope, SlopeAt
from pixelaudit.core.edits import apply_edit
from pixelaudit.models import Model
from pixelaudit.models.outputs import pull_back
from pixelaudit.models.torch_module import TorchBackend, to_numpy


class Slopes:
    """Answers `SlopeAt` asks in batches. No weight gets a gradient."""

    def __init__(
        self,
        forward: Callable[[torch.Tensor], torch.Tensor],
        backend: TorchBackend,
        model: Model,
        batch_size: int,
    ) -> None:
        self._forward, self._backend = forward, backend
        self._model, self._batch_size = model, batch_size

    def __call__(self, asks: Sequence[tuple[Pixels, SlopeAt]]) -> list[Slope]:
        starts = range(0, len(asks), self._batch_size)
        return [s for start in starts for s in self._batch(asks[start : start + self._batch_size])]

    def _batch(self, asks: Sequence[tuple[Pixels, SlopeAt]]) -> list[Slope]:
        count = len(asks)
        asks = list(asks) * (self._model.smallest_batch if count == 1 else 1)
        images = np.stack([apply_edit(clean, ask.edit) for clean, ask in asks])
        with self._backend.evaluating(), torch.inference_mode(False), torch.enable_grad():
            pixels = self._backend.to_tensor(images).requires_grad_()
            outputs = self._forward(pixels).reshape(len(images), -1)
            raw = to_numpy(outputs)
            logits = self._model.as_logits(raw)
            weights = np.stack(
                [ask.goal.margin_slope(row) for (_, ask), row in zip(asks, logits, strict=True)]
            )
            [gradient] = torch.autograd.grad(
                outputs,
                pixels,
                outputs.new_tensor(pull_back(weights, raw, self._model.output or "logits")),
            )
        gradients = to_numpy(gradient.permute(0, 2, 3, 1).flatten(1, 2))
        return list(map(Slope, logits[:count], np.nan_to_num(gradients, posinf=0, neginf=0)))
