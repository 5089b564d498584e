"""`timm:NAME`, with the preprocessing and class names that its authors published."""

from typing import Any

import timm
import torch
from timm.data import infer_imagenet_subset, resolve_model_data_config

from pixelaudit.core.classes import Classes
from pixelaudit.core.errors import as_input_error
from pixelaudit.core.framing import Framing
from pixelaudit.models.imagenet import imagenet_classes
from pixelaudit.models.request import Loaded, Wanted
from pixelaudit.models.weights import with_weights


def load(text: str, wanted: Wanted) -> Loaded:
    name, stated, weights = text.removeprefix("timm:"), wanted.framing, wanted.weights
    # Building a model initialises it at random, which must not move the caller's generator.
    with as_input_error(f"cannot load timm:{name}", Exception), torch.random.fork_rng(devices=[]):
        module = timm.create_model(name, pretrained=weights is None)
    if weights is not None:
        module = with_weights(module, weights, lambda n: timm.create_model(name, num_classes=n))
    config = resolve_model_data_config(module)
    channels, height, width = config["input_size"]
    framing = Framing(
        size=stated.size or (height, width),
        channels=stated.channels or channels,
        mode=config["crop_mode"],
        crop_fraction=config["crop_pct"],
        interpolation=config["interpolation"],
    )
    preprocessing = {"mean": config["mean"], "std": config["std"]}
    return Loaded(module, framing, preprocessing, _classes(module), has_weights=True)


def _classes(module: Any) -> Classes | None:
    if (names := module.pretrained_cfg.get("label_names")) and len(names) == module.num_classes:
        return Classes(len(names), tuple(map(str, names)))
    if (subset := infer_imagenet_subset(module)) is None:
        return None
    return imagenet_classes(subset)
