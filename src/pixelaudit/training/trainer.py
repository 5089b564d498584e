"""Trains one of the papers' networks, a step at a time."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from pixelaudit.graph.bfloat16 import has_bfloat16
from pixelaudit.graph.winograd import Workspace
from pixelaudit.models.zoo.networks import NETWORKS
from pixelaudit.training import fast_conv
from pixelaudit.training.batches import Batches
from pixelaudit.training.muon import Muon
from pixelaudit.training.optimisers import Optimisers
from pixelaudit.training.recipes import SIDES, Recipe
from pixelaudit.training.splits import LabelledImages

# Muon's steps add up like a random walk, so their length goes with the root of their number.
_TOTAL_TURN, _LONGEST_TURN = 1.2, 0.1
_NORM_RATE = 0.02


class Trainer:
    def __init__(
        self, name: str, recipe: Recipe, lessons: LabelledImages, classes: int, seed: int,
        device: torch.device,
    ) -> None:  # fmt: skip
        self._recipe, self._batches = recipe, Batches(lessons, recipe.batch, seed, mirror=True)
        self._device, self._is_rough = device, has_bfloat16(device)
        self.steps = recipe.epochs * self._batches.per_epoch
        some = lessons.images[:: len(lessons.labels) // 2000 + 1] / 255
        self.mean = some.mean(axis=(0, 1, 2)).round(3).tolist()
        self.std = some.std(axis=(0, 1, 2)).round(3).clip(min=0.01).tolist()
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            self._layers = NETWORKS[name](classes)
        self.network: nn.Module = self._layers
        self.network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.optimisers = self._make_optimisers()
        self._workspace = Workspace()

    def _make_optimisers(self) -> Optimisers:
        convolutions = [
            layer.weight
            for layer in self._layers
            if isinstance(layer, nn.Conv2d) and layer.bias is None
        ]
        rest = [
            {"params": [weight], "lr": _NORM_RATE if weight.ndim == 1 else 1 / weight.shape[1]}
            for weight in self.network.parameters()
            if not any(weight is other for other in convolutions)
        ]
        turn = min(_TOTAL_TURN / self.steps**0.5, _LONGEST_TURN)
        return Optimisers(Muon(convolutions, turn, resize=True), rest, self.steps)

    def step(self, number: int) -> float:
        """Returns the batch's loss."""
        share = (number + 0.5) / self.steps
        inputs, labels = self._batch(number, next(side for end, side in SIDES if share <= end))
        total, parts = 0.0, -(-len(labels) // self._recipe.chunk)
        self.network.zero_grad()
        for part, truth in zip(inputs.tensor_split(parts), labels.tensor_split(parts), strict=True):
            loss = functional.cross_entropy(self._logits(part), truth) / parts
            loss.backward()  # type: ignore[no-untyped-call]
            total += loss.item()
        self.optimisers.step(number)
        return total

    def _logits(self, inputs: Tensor) -> Tensor:
        if not self._is_rough and self._device.type == "cpu":
            return fast_conv.forward(self._layers, inputs, self._workspace)
        with torch.autocast(self._device.type, torch.bfloat16, enabled=self._is_rough):
            logits: Tensor = self.network(inputs)
        return logits.float()

    def _batch(self, number: int, side: int) -> tuple[Tensor, Tensor]:
        images, labels, _ = self._batches.at(number)
        pixels = torch.from_numpy(images).to(self._device) / 255
        inputs = (pixels - pixels.new_tensor(self.mean)) / pixels.new_tensor(self.std)
        inputs = functional.interpolate(inputs.permute(0, 3, 1, 2), side, mode="bilinear")
        return inputs, torch.from_numpy(labels).to(self._device)
