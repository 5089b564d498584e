"""`timm:NAME`, with the preprocessing and class names that its authors published."""

import os
from typing import Any

import timm
import torch
from timm.data import ImageNetInfo, infer_imagenet_subset, resolve_model_data_config

from pixelaudit.core.classes import Classes
from pixelaudit.core.errors import InputError, one_line
from pixelaudit.core.framing import Framing
from pixelaudit.models.weights import load_weights


def load_timm(
    name: str, stated: Framing, weights: str | os.PathLike[str] | None
) -> tuple[torch.nn.Module, Framing, dict[str, Any], Classes | None]:
    try:
        # Building a model initialises it at random, which must not move the caller's generator.
        with torch.random.fork_rng(devices=[]):
            module = timm.create_model(name, pretrained=weights is None)
    except Exception as error:
        raise InputError(f"cannot load timm:{name} ({one_line(error)})") from error
    if weights is not None:
        load_weights(module, weights)
    config = resolve_model_data_config(module)
    channels, height, width = config["input_size"]
    framing = Framing(
        size=stated.size or (height, width),
        channels=stated.channels or channels,
        mode=config["crop_mode"],
        crop_fraction=config["crop_pct"],
        interpolation=config["interpolation"],
    )
    return module, framing, {"mean": config["mean"], "std": config["std"]}, _classes(module)


def _classes(module: Any) -> Classes | None:
    if names := module.pretrained_cfg.get("label_names"):
        return Classes(len(names), tuple(map(str, names)))
    if (subset := infer_imagenet_subset(module)) is None:
        return None
    info = ImageNetInfo(subset)
    ids = info.label_names()
    lemmas = [info.label_name_to_description(wordnet_id) for wordnet_id in ids]
    return Classes(
        len(ids),
        names=tuple(lemma.split(", ")[0] for lemma in lemmas),
        aliases=tuple((i, lemma, *lemma.split(", ")) for i, lemma in zip(ids, lemmas, strict=True)),
    )
