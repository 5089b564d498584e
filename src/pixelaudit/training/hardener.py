"""Fine-tunes a model on adversarial examples or on masked views, a step at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pixelaudit.attacks import Attack
from pixelaudit.core.arrays import images_within
from pixelaudit.core.errors import ModelError
from pixelaudit.core.lattices import Lattices
from pixelaudit.graph.bfloat16 import has_bfloat16
from pixelaudit.models import Model
from pixelaudit.models.torch_module import TorchBackend
from pixelaudit.models.views import views_for
from pixelaudit.oracle.forms import as_logits
from pixelaudit.training.batches import Batches
from pixelaudit.training.examples import with_lp_perturbation, with_pixels
from pixelaudit.training.muon import Muon
from pixelaudit.training.optimisers import Optimisers
from pixelaudit.training.splits import LabelledImages

BATCH = 64
# A step's length as a share of the weights' own: a stranger's may be on any scale.
_TOTAL_TURN, _LONGEST_TURN, _VECTOR_RATE, _SMALLEST_SIZE = 0.35, 0.03, 0.01, 0.01
# How hard the scores of a few-pixel example are tied to those of its clean image.
_TIE = 1.5
# The same for two masked views: a certificate needs them all to agree.
_VIEW_TIE = 1.5
# Views that show most of the image are nearly learnt already, and long steps would cost accuracy.
_PACE_FOR_LIGHT_MASKS = 0.15
_FEWEST_FOR_STATISTICS = 32
_BATCH_NORMS = torch.nn.BatchNorm1d, torch.nn.BatchNorm2d


class Hardener:
    """Dropout stays off. Batch norm learns only if enough images pass together."""

    def __init__(
        self, model: Model, attack: Attack, lessons: LabelledImages, steps: int, seed: int
    ) -> None:
        assert isinstance(model.backend, TorchBackend)
        self._backend, self._kind = model.backend, model.output or "logits"
        self._attack, self.steps, self.network = attack, steps, model.backend.module
        self._learn = self._from_examples
        if model.masking is not None:
            self._learn = partial(self._from_views, model.masking)
        self._batches = Batches(lessons, BATCH, seed, mirror=False)  # a mirror may change a class
        self._chunk = images_within(
            2**22 if self._backend.like.is_cuda else 2**15, lessons.images[0].shape
        )
        self._is_rough = has_bfloat16(self._backend.like.device)
        weights = [w.requires_grad_() for w in self.network.parameters() if w.is_floating_point()]
        is_light = model.masking is not None and 2 * model.masking.masked[-1] < model.masking.total
        pace = _PACE_FOR_LIGHT_MASKS if is_light else 1
        turn, rate = pace * min(_TOTAL_TURN / steps**0.5, _LONGEST_TURN), pace * _VECTOR_RATE
        muon = Muon([{"params": [w for w in weights if w.ndim > 1]}], turn, resize=False)
        vectors = [{"params": [w], "lr": rate * _size(w)} for w in weights if w.ndim <= 1]
        self.optimisers = Optimisers(muon, vectors, steps)
        is_ample = min(self._chunk, len(lessons.labels)) >= _FEWEST_FOR_STATISTICS
        self._norms = [
            m for m in self.network.modules() if isinstance(m, _BATCH_NORMS) and is_ample
        ]

    def step(self, number: int) -> float:
        pixels, classes, rng = self._batches.at(number)
        images = torch.from_numpy(pixels).to(self._backend.like.device).float()
        labels = torch.from_numpy(classes).to(images.device)
        self.network.zero_grad()
        with self._backend.evaluating(), self._learning_statistics():
            count = -(-len(images) // self._chunk)
            parts = zip(images.tensor_split(count), labels.tensor_split(count), strict=True)
            loss = sum(self._learn(part.clone(), truth, rng) for part, truth in parts)
        if not np.isfinite(loss):
            raise ModelError("its loss became NaN or infinite in training")
        self.optimisers.step(number)
        return loss / len(images)

    def _from_views(
        self, lattices: Lattices, images: Tensor, labels: Tensor, rng: np.random.Generator
    ) -> float:
        """From two of the most masked views of each image."""
        masker = views_for(images.shape[1], images.shape[2], lattices, images.device)
        hardest = np.flatnonzero(lattices.masks().sum(1) == lattices.masked[-1])
        pairs = labels.new_tensor(hardest[rng.random((len(images), len(hardest))).argsort()[:, :2]])
        views = torch.cat([masker(i[None], pair) for i, pair in zip(images, pairs, strict=True)])
        logits = self._logits(views.flatten(0, 1))
        loss = functional.cross_entropy(logits, labels.repeat_interleave(2), reduction="sum")
        loss = loss + _VIEW_TIE * _squared_gap(logits[::2], logits[1::2])
        loss.backward()  # type: ignore[no-untyped-call]
        return loss.item()

    def _from_examples(self, images: Tensor, labels: Tensor, rng: np.random.Generator) -> float:
        """From the clean images and from their examples."""
        clean = self._logits(images.requires_grad_())
        loss = functional.cross_entropy(clean, labels, reduction="sum")
        if self._attack.threat_model.norm == "pixels":
            [slopes] = torch.autograd.grad(loss, images, retain_graph=True, materialize_grads=True)
            pixels = int(self._attack.threat_model.limit or 1)
            changed = self._logits(with_pixels(images.detach(), slopes.nan_to_num(), pixels, rng))
            loss = loss + _TIE * _squared_gap(changed, clean)
        else:
            slopes_at = partial(self._slopes, labels)
            changed = self._logits(
                with_lp_perturbation(images.detach(), slopes_at, self._attack, rng)
            )
        loss = loss + functional.cross_entropy(changed, labels, reduction="sum")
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

    @contextmanager
    def _learning_statistics(self) -> Iterator[None]:
        try:
            for norm in self._norms:
                norm.train()
            yield
        finally:
            for norm in self._norms:
                norm.eval()


def _squared_gap(one: Tensor, other: Tensor) -> Tensor:
    """Between rows of logits, but for a shift of a whole row, which changes no answer."""
    moves = one - other
    return (moves - moves.mean(1, keepdim=True)).square().mean(1).sum()


def _size(weight: Tensor) -> float:
    return max(weight.detach().float().square().mean().sqrt().item(), _SMALLEST_SIZE)
