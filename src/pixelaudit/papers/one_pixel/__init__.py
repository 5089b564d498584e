"""Su, Vargas and Sakurai, "One Pixel Attack for Fooling Deep Neural Networks"."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pixelaudit as pa
from pixelaudit.core.errors import InputError
from pixelaudit.core.framing import Framing
from pixelaudit.papers.one_pixel import figures, tables
from pixelaudit.papers.one_pixel.experiments import CIFAR, IMAGENET, KAGGLE, Experiments
from pixelaudit.papers.one_pixel.published import NAMES
from pixelaudit.papers.reproduction import (
    Effort,
    Reproduction,
    Size,
    claim_folder,
    labelled,
    load_or_hint,
    publish,
)


def reproduce_one_pixel(
    cifar: Any = "cifar10",
    *,
    kaggle: Any = None,
    imagenet: Any = None,
    alexnet: Any = "torchvision:alexnet",
    networks: Sequence[str] | Mapping[str, Any] | None = None,
    out: str | os.PathLike[str] = "runs/one-pixel",
    size: Size = "default",
    scale: float = 1,
    seed: int = 0,
    device: str = "auto",
    progress: bool = True,
) -> Reproduction:
    """Run the paper's experiments with its `de` and our `pixel`, and write `out`/index.html.

    `kaggle` and `imagenet` are data sources; without one, its tables are left out. `networks` names
    some of allconv, nin and vgg16, or maps those names to other models. The same call goes on after
    a stop, and a larger `scale` does only the new work.
    """
    effort = Effort(size, scale)
    given = {CIFAR: cifar, KAGGLE: kaggle, IMAGENET: imagenet}
    data = {name: pa.open_data(source) for name, source in given.items() if source is not None}
    large = None if imagenet is None else load_or_hint(alexnet, "alexnet", device)
    names = dict.fromkeys(networks or NAMES)
    weights = {name: pa.zoo_weights(name) for name in names}
    for name in data.keys() - {KAGGLE}:
        if not data[name].has_labels:
            raise InputError(f"{data[name].source} has no labels, and the paper's rates need them")
    folder = claim_folder(out, {"paper": "one-pixel", "size": size, "seed": seed})
    models = {
        name: _as_model(networks[name])
        if isinstance(networks, Mapping)
        else _from_zoo(name, weights[name], cifar, device, progress)
        for name in names
    }
    titles = {name: labelled(NAMES[name], model, name) for name, model in models.items()}
    lab = Experiments(folder, data, titles, effort, seed, progress)
    for name, model in models.items():
        lab.on_small_images(name, model)
    if large is not None:
        titles["alexnet"] = labelled("AlexNet", large, "alexnet")
        framing = Framing(large.framing.size if size == "tiny" else (227, 227), 3)
        # No option gives this framing, so the run must not say how to load the model again.
        unnamed = replace(large.provenance, source=None)
        framing = replace(framing, interpolation="nearest")
        lab.on_imagenet(replace(large, framing=framing, provenance=unnamed))

    notes = [
        effort.in_words(seed),
        "de is the paper's differential evolution, and pixel is pixelaudit's own search.",
        *(
            f"No {name} images were given, so those rows are missing."
            for name in given - data.keys()
        ),
    ]
    return publish(folder, "One Pixel Attack, reproduced", notes, tables.of(lab), figures.of(lab))


def _as_model(given: Any) -> pa.Model:
    return given if isinstance(given, pa.Model) else pa.load_model(given)


def _from_zoo(name: str, weights: Path, cifar: Any, device: str, progress: bool) -> pa.Model:
    if not weights.exists() and isinstance(cifar, str) and cifar == "cifar10":
        pa.train(name, cifar, device=device, progress=progress)
    return pa.load_model(f"zoo:{name}", device=device)
