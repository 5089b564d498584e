"""A model with its preprocessing, defences and threshold, as one module."""

import copy

import torch
from torch import Tensor, nn

from pixelaudit.core.arrays import Pixels
from pixelaudit.core.errors import InputError
from pixelaudit.deploy.filters import steps_of
from pixelaudit.graph.program import UnsupportedError
from pixelaudit.models import Model
from pixelaudit.models.double_masking import DoubleMasking
from pixelaudit.models.torch_module import TorchBackend
from pixelaudit.models.views import Views
from pixelaudit.oracle.forms import as_logits
from pixelaudit.oracle.white_box import white_box


class Standalone(nn.Module):
    """From floats (N, C, H, W) in grey levels to logits, less any threshold."""

    def __init__(self, model: Model, image: Pixels) -> None:
        """`model` is calibrated for images like this one."""
        super().__init__()
        try:
            scored = white_box(model.bare, image).model
        except UnsupportedError as error:
            raise InputError(f"{model.name} cannot be saved, because {error}") from error
        assert isinstance(scored.backend, TorchBackend)
        self._backend = copy.deepcopy(scored.backend.on("cpu"))
        self._kind, self._gives_labels = scored.output or "logits", model.output == "labels"
        self._steps, offsets = steps_of(model.defence), model.rule.offsets
        self._offsets = torch.tensor(0.0 if offsets is None else offsets)
        self.network = self._backend.module.requires_grad_(False)
        self.views = model.masking and Views(image.shape[0], image.shape[1], model.masking)
        self.decision = model.masking and DoubleMasking(model.masking, model.rule)
        self.eval()

    def forward(self, pixels: Tensor) -> Tensor:
        images = pixels.round().clamp(0, 255).permute(0, 2, 3, 1)
        if self.views is None or self.decision is None:
            return self._logits(images) - self._offsets
        views = self.views(images)
        logits = self._logits(views.flatten(0, 1))
        scores: Tensor = self.decision(logits.reshape(-1, views.shape[1], logits.shape[1]))
        return scores - self._offsets

    def _logits(self, images: Tensor) -> Tensor:
        for step in self._steps:
            images = step(images)
        planes = images.permute(0, 3, 1, 2).contiguous().to(self._backend.like.dtype)
        logits = as_logits(self._backend.forward(planes).reshape(planes.shape[0], -1), self._kind)
        if not self._gives_labels:
            return logits
        is_answer = torch.arange(logits.shape[1]) == logits.argmax(1, keepdim=True)
        return as_logits(is_answer.float(), "labels")
