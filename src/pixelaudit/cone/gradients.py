"""Losses and their gradients with respect to the pixels. No weight gets a gradient."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pixelaudit.core.arrays import Floats, Pixels
from pixelaudit.core.asks import Slope, SlopeAt
from pixelaudit.core.edits import apply_edit
from pixelaudit.core.filter import Filter
from pixelaudit.core.goal import TIE, Goal
from pixelaudit.core.room import Room
from pixelaudit.models import Model
from pixelaudit.models.scores import OutputKind
from pixelaudit.models.torch_module import TorchBackend, to_numpy


class Aims(NamedTuple):
    """Many goals, as tensors."""

    own: Tensor  # (N, 1): the label, or the target if there is one
    side: Tensor  # (N,): 1 to push that class down, -1 to lift it
    rivals: Tensor  # (N, classes): the classes that the loss holds against it

    @classmethod
    def of(cls, goals: Sequence[Goal], classes: int, device: torch.device) -> "Aims":
        own = torch.tensor([[g.label if g.target is None else g.target] for g in goals])
        side = torch.tensor([1.0 if goal.target is None else -1.0 for goal in goals])
        return cls(own.to(device), side.to(device), (torch.arange(classes) != own).to(device))

    def margin(self, logits: Tensor) -> Tensor:
        """Below zero exactly where the goal is reached, as with `Goal.margin`."""
        others = logits.scatter(1, self.own, -math.inf)
        margin = (logits.gather(1, self.own)[:, 0] - others.amax(1)) * self.side
        is_reached = (logits.argmax(1) == self.own[:, 0]) == (self.side < 0)
        return margin.where((margin != 0) | ~is_reached, -TIE)

    def loss(self, logits: Tensor, soft: bool) -> Tensor:
        """As log-odds, cross-entropy has the same direction of descent, and never saturates."""
        behind = (logits - logits.gather(1, self.own)).where(self.rivals, -math.inf)
        return (behind.logsumexp(1) if soft else behind.max(1).values) * -self.side


class Seen(NamedTuple):
    logits: Tensor
    loss: Tensor
    gradient: Tensor | None


class Gradients:
    """Looks at float images (N, H, W, C), in grey levels, through one form of the model."""

    def __init__(
        self,
        forward: Callable[[Tensor], Tensor],
        kind: OutputKind,
        backend: TorchBackend,
        batch_size: int,
        smallest_batch: int,
    ) -> None:
        """`forward` takes what the backend's does, and gives outputs of this `kind`."""
        self._forward, self._kind, self._backend = forward, kind, backend
        self.batch_size, self._smallest_batch = batch_size, smallest_batch
        self.device = backend.like.device
        self.defence: Filter | None = None  # in front of the model
        self._room = Room()

    def __call__(
        self, images: Tensor, aims: Aims, soft: bool, gradient: bool, zoom: Tensor | None = None
    ) -> Seen:
        """One batch."""

        def see(part: slice) -> Seen:
            own = Aims(*(column[part] for column in aims))
            return self._see(
                images[part], own, soft, gradient, None if zoom is None else zoom[part]
            )

        first, *rest = self._room.fit(see, len(images))
        if not rest:
            return first
        logits, losses, slopes = zip(first, *rest, strict=True)
        return Seen(torch.cat(logits), torch.cat(losses), torch.cat(slopes) if gradient else None)

    def _see(
        self, images: Tensor, aims: Aims, soft: bool, gradient: bool, zoom: Tensor | None
    ) -> Seen:
        with self._backend.evaluating(), torch.set_grad_enabled(gradient):
            images = images.detach().requires_grad_(gradient)
            pixels = images.permute(0, 3, 1, 2)
            pixels = pixels if zoom is None else _zoomed(pixels, zoom)
            pixels = pixels if self.defence is None else _filtered(pixels, self.defence)
            if spare := self._padded(len(pixels)) - len(pixels):
                pixels = torch.cat([pixels, pixels[:spare].detach()])
            raw = self._forward(pixels.to(self._backend.like.dtype)).reshape(len(pixels), -1)
            logits = as_logits(raw[: len(images)].float(), self._kind)
            loss = aims.loss(logits, soft)
            if not gradient:
                return Seen(logits, loss, None)
            [slopes] = torch.autograd.grad(loss.sum(), images)
        return Seen(logits.detach(), loss.detach(), slopes.nan_to_num_(0, 0, 0))

    def _padded(self, count: int) -> int:
        """Kernels are compiled for each batch size, so there are only a few to each doubling."""
        step = max(2 ** count.bit_length() // (4 if self.device.type == "cuda" else 16), 1)
        most = min(self.batch_size, self._room.most)
        return max(min(-(-count // step) * step, most), count, self._smallest_batch)

    @torch.inference_mode(False)
    def slopes(self, asks: Sequence[tuple[Pixels, SlopeAt]], classes: int) -> list[Slope]:
        """Answers the pixel searches."""
        answers: list[Slope] = []
        for start in range(0, len(asks), self.batch_size):
            part = asks[start : start + self.batch_size]
            images = torch.from_numpy(np.stack([apply_edit(c, ask.edit) for c, ask in part]))
            aims = Aims.of([ask.goal for _, ask in part], classes, self.device)
            seen = self(images.to(self.device).float(), aims, soft=False, gradient=True)
            assert seen.gradient is not None
            answers += map(Slope, to_numpy(seen.logits), to_numpy(seen.gradient.flatten(1, 2)))
        return answers


@torch.inference_mode(False)
def margin_slopes(model: Model, images: Pixels, goal: Goal) -> Floats:
    """Through the module as it is."""
    backend, count = model.backend, len(images)
    assert isinstance(backend, TorchBackend)
    assert model.classes is not None
    plain = Gradients(
        lambda x: backend.forward(x.contiguous()),
        model.output or "logits",
        backend,
        count,
        model.smallest_batch,
    )
    asks = [(image, SlopeAt({}, goal)) for image in images]
    slopes = [slope.gradient for slope in plain.slopes(asks, model.classes.count)]
    return np.stack(slopes).reshape(images.shape)


def as_logits(raw: Tensor, kind: OutputKind) -> Tensor:
    """`outputs.to_logits`, for autograd."""
    single = raw.shape[1] == 1
    if kind == "logits" or (kind == "log-probabilities" and not single):
        return (functional.pad(raw, (1, 0)) if single else raw).clamp_min(-1e30)
    raw = raw.exp() if kind == "log-probabilities" else raw
    limits = torch.finfo(raw.dtype)
    logits = raw.clamp_min(limits.tiny).log()  # 1 / tiny is finite
    if single or kind == "sigmoids":
        logits = logits - (1 - raw).clamp_min(limits.eps / 4).log()
    return functional.pad(logits, (1, 0)) if single else logits


def _filtered(pixels: Tensor, defence: Filter) -> Tensor:
    """The real filter on the way in, and its stand-in on the way back."""

    def on_arrays(step: Callable[[Any], Any], planes: Tensor) -> Tensor:
        result = step(planes.permute(0, 2, 3, 1).contiguous().numpy(force=True))
        return torch.from_numpy(result).to(planes.device).permute(0, 3, 1, 2)

    filtered = on_arrays(defence, pixels.round().byte()) + (pixels - pixels.detach())
    if filtered.requires_grad and (backward := defence.backward):
        filtered.register_hook(partial(on_arrays, backward))  # type: ignore[no-untyped-call]
    return filtered


def _zoomed(pixels: Tensor, zoom: Tensor) -> Tensor:
    """Each image shrunk onto black. Those at scale 1 stay exactly as they are."""
    scale, shift = zoom[:, :1, None], zoom[:, 1:, None]
    moves = torch.cat([torch.eye(2, device=zoom.device).expand(len(zoom), 2, 2), shift], 2) / scale
    grid = functional.affine_grid(moves, list(pixels.shape), align_corners=False)
    shrunk = functional.grid_sample(pixels, grid, align_corners=False)
    return pixels.where(scale[..., None] == 1, shrunk)
