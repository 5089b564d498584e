"""The forms in which a model can be run on whole images, with gradients or without."""

import copy
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pixelaudit.core.backoff import Backoff, users_code
from pixelaudit.core.filter import Filter
from pixelaudit.defences.filters import Chain
from pixelaudit.graph.program import UnsupportedError
from pixelaudit.models import Model
from pixelaudit.models.scores import OutputKind, to_logits
from pixelaudit.models.torch_module import TorchBackend

Forward = Callable[[Tensor], Tensor]


class Gradient(NamedTuple):
    logits: Tensor
    loss: Tensor
    gradient: Tensor


class Form:
    """From images (N, H, W, C) in grey levels to logits, in batches that fit."""

    def __init__(self, forward: Forward, batch_size: int, is_users: bool) -> None:
        """An error in the user's own code is the model's failure. One in a graph is our bug."""
        self._forward, self._is_users = forward, is_users
        self.backoff = Backoff(batch_size)
        self.defence: Filter | None = None  # in front of the model

    def __call__(self, images: Tensor) -> Tensor:
        return torch.cat(self.backoff.map(lambda part: self.once(images[part]), len(images)))

    def behind(self, stage: Filter) -> "Form":
        form = copy.copy(self)
        form.defence = stage if self.defence is None else Chain([stage, self.defence])
        return form

    def once(self, images: Tensor) -> Tensor:
        images = images if self.defence is None else _filtered(images, self.defence)
        with users_code() if self._is_users else nullcontext():
            return self._forward(images)

    def value_and_grad(
        self,
        images: Tensor,
        loss: Callable[[Tensor, slice], Tensor],
        transform: Callable[[Tensor, slice], Tensor] | None = None,
    ) -> Gradient:
        """`loss` and `transform` get some of the images, and which ones those are."""

        @torch.enable_grad()
        def descend(part: slice) -> Gradient:
            inputs = images[part].detach().requires_grad_()
            logits = self.once(inputs if transform is None else transform(inputs, part))
            values = loss(logits, part)
            with users_code() if self._is_users else _missing_derivatives():
                [slopes] = torch.autograd.grad(values.sum(), inputs)
            return Gradient(logits.detach(), values.detach(), slopes.nan_to_num_(0, 0, 0))

        parts = self.backoff.map(descend, len(images))
        return parts[0] if len(parts) == 1 else Gradient(*map(torch.cat, zip(*parts, strict=True)))


@contextmanager
def _missing_derivatives() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not re.search("not implemented|does not require grad|not have been used", str(error)):
            raise
        raise UnsupportedError("one of its calls has no gradient") from error


def reference_form(model: Model, batch_size: int) -> Form:
    """The model as the user runs it, which is all that there is outside PyTorch."""

    def forward(images: Tensor) -> Tensor:
        logits = model.logits(images.byte().numpy(force=True))
        return torch.from_numpy(logits).to(images.device)

    return Form(forward, batch_size, is_users=False)


def tensor_form(
    run: Forward, kind: OutputKind, backend: TorchBackend, batch_size: int, smallest_batch: int,
    is_users: bool = False,
) -> Form:  # fmt: skip
    """`run` takes what the backend's `forward` does, and gives outputs of this `kind`."""

    def forward(images: Tensor) -> Tensor:
        count, pixels = len(images), images.permute(0, 3, 1, 2).to(backend.like.dtype)
        # Kernels are compiled for each batch size, so there are only a few to each doubling.
        step = max(2 ** count.bit_length() // (4 if pixels.is_cuda else 16), 1)
        padded = min(-(-count // step) * step, form.backoff.batch_size)
        if (spare := max(padded, smallest_batch) - count) > 0:
            pixels = torch.cat([pixels, pixels[:spare].detach()])
        return as_logits(run(pixels).reshape(len(pixels), -1)[:count], kind)

    form = Form(forward, batch_size, is_users)
    return form


def as_logits(raw: Tensor, kind: OutputKind) -> Tensor:
    return to_logits(raw.to(torch.promote_types(raw.dtype, torch.float32)), kind)


def _filtered(images: Tensor, stage: Filter) -> Tensor:
    return _BPDA.apply(images, stage) if images.is_floating_point() else _on_arrays(stage, images)


class _BPDA(torch.autograd.Function):
    """The real filter on the way in, and its approximation on the way back."""

    @staticmethod
    def forward(ctx: Any, images: Tensor, stage: Filter) -> Tensor:
        ctx.transposed = stage.backward
        return _on_arrays(stage, images.round().clamp_(0, 255).byte()).to(images.dtype)

    @staticmethod
    def backward(ctx: Any, slopes: Tensor) -> tuple[Tensor, None]:
        return slopes if ctx.transposed is None else _on_arrays(ctx.transposed, slopes), None


def _on_arrays(step: Callable[[Any], Any], values: Tensor) -> Tensor:
    return torch.from_numpy(step(values.contiguous().numpy(force=True))).to(values.device)
