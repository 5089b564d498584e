"""`train`: one of the one-pixel paper's networks, from nothing."""

import os
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch

from pixelaudit.core.errors import require_whole
from pixelaudit.core.files import refuse_used_file
from pixelaudit.metrics.rates import Rate
from pixelaudit.models import load_model, zoo
from pixelaudit.models.torch_module import device_named
from pixelaudit.models.weights import require_safetensors
from pixelaudit.models.zoo.card import Card, write_weights
from pixelaudit.report.progress import ProgressDisplay
from pixelaudit.training.checkpoint import Checkpoint
from pixelaudit.training.recipes import RECIPES
from pixelaudit.training.splits import accuracy_of, classes_of, read_both, split
from pixelaudit.training.trainer import Trainer


@dataclass(frozen=True, repr=False)
class Trained:
    weights: Path
    card: Card

    @property
    def accuracy(self) -> Rate:
        return Rate(self.card.correct, self.card.tested_on)

    def as_dict(self) -> dict[str, Any]:
        return asdict(self.card) | {
            "weights": str(self.weights),
            "accuracy": self.accuracy.as_dict(),
        }

    def __repr__(self) -> str:
        name = self.card.network
        weights = "" if self.weights == zoo.zoo_weights(name) else f" --weights {self.weights}"
        return (
            f"Accuracy on images that it did not train on: {self.accuracy}\n"
            f"Audit it with: pixelaudit run zoo:{name} DATA{weights}"
        )


@torch.inference_mode(False)
@torch.enable_grad()
def train(
    network: str,
    images: Any,
    labels: Any = None,
    *,
    test: Any = None,
    out: str | os.PathLike[str] | None = None,
    epochs: int | None = None,
    seed: int = 0,
    bits: int | None = None,
    window: tuple[float, float] | str | None = None,
    device: str = "auto",
    progress: bool = True,
) -> Trained:
    """Train `allconv`, `nin` or `vgg16` on labelled images, resized to 32x32.

    `test` is any data source, or a pair of images and labels; without it a tenth is held out, and
    `"cifar10"` brings its own. The weights go to `out`: by default NAME.safetensors, which for
    `vgg16` lies in the cache, where `zoo:vgg16` finds it. The same call goes on after a stop.
    """
    zoo.require_network(network)
    recipe, seed = RECIPES[network], require_whole("seed", seed, least=0)
    recipe = recipe if epochs is None else replace(recipe, epochs=require_whole("epochs", epochs))
    default = Path(f"{network}.safetensors") if network in zoo.SHIPPED else zoo.zoo_weights(network)
    weights = default if out is None else Path(out).expanduser()
    require_safetensors(weights)
    refuse_used_file(weights)
    place = device_named(device)
    (dataset, _), _ = parts = split(images, labels, test, seed, bits=bits, window=window)
    classes = classes_of(dataset)
    train_set, test_set = read_both(parts, zoo.FRAMING, classes)

    trainer = Trainer(network, recipe, train_set, classes.count, seed, place)
    job = {
        "network": network,
        "recipe": str(recipe),
        "seed": seed,
        "images digest": train_set.digest,
    }
    checkpoint = Checkpoint(weights, job, trainer)
    opening = f"Training {network} on {len(train_set.labels):,} images: {recipe}."
    checkpoint.take_steps(ProgressDisplay(trainer.steps, progress, checkpoint.done), opening)

    stored = trainer.network.half().float()
    model = load_model(stored, size=zoo.FRAMING.size, mean=trainer.mean, std=trainer.std)
    accuracy = accuracy_of(model, test_set)
    card = Card(
        network, classes.count, list(classes.names), trainer.mean, trainer.std, str(recipe), seed,
        len(train_set.labels), accuracy.count, accuracy.total,
    )  # fmt: skip
    write_weights(weights, stored, card)
    checkpoint.path.unlink()
    return Trained(weights, card)
