"""`torchvision:NAME` or `torchvision:NAME.WEIGHTS`, with its own preprocessing and class names."""

import re
from dataclasses import replace
from difflib import get_close_matches
from typing import Any

import numpy as np
import torch
import torchvision
from PIL import Image
from torchvision.transforms import functional

from pixelaudit.core.arrays import Pixels
from pixelaudit.core.errors import InputError, as_input_error
from pixelaudit.core.framing import Framing
from pixelaudit.models.imagenet import published_classes
from pixelaudit.models.request import Loaded, Wanted
from pixelaudit.models.weights import with_weights

# With their published weights, these undo ImageNet's normalisation. Built without, they do not.
_TWO_INPUTS = ("inception_v3", "googlenet")


def load(text: str, wanted: Wanted) -> Loaded:
    name, _, version = text.removeprefix("torchvision:").partition(".")
    known = torchvision.models.list_models(torchvision.models)
    if name not in known:
        close = get_close_matches(name, known, n=1)
        hint = f"; did you mean {close[0]!r}?" if close else ""
        raise InputError(f"torchvision has no classifier {name!r}{hint}")
    versions = torchvision.models.get_model_weights(name).__members__
    is_from_scratch = version.upper() == "SCRATCH"
    if is_from_scratch and wanted.weights is None:
        raise InputError(f"{text} is for weights that you trained: give them with --weights")
    if name in _TWO_INPUTS and wanted.weights is not None and not version:
        raise InputError(
            f"torchvision's {name} scales its input in one way if it was tuned from the published "
            f"weights, and in another if not: say {text}.DEFAULT or {text}.SCRATCH"
        )
    chosen = "DEFAULT" if is_from_scratch or not version else version.upper()
    if (published := versions.get(chosen)) is None:
        raise InputError(f"the weights of torchvision's {name} are {', '.join(versions)}")
    steps, names = published.transforms(), published.meta["categories"]
    side = steps.crop_size[0]

    options: dict[str, Any] = {}
    if name in _TWO_INPUTS:
        options = {
            "transform_input": not is_from_scratch,
            "init_weights": False,
            "aux_logits": wanted.weights is None,
        }
    options |= {"image_size": side} if name.startswith("vit_") else {}

    def build(class_count: int) -> Any:
        return torchvision.models.get_model(name, num_classes=class_count, **options)

    with torch.random.fork_rng(devices=[]):
        module = usual = build(len(names))
    if wanted.weights is not None:
        module = with_weights(usual, wanted.weights, build)
    else:
        with as_input_error(f"cannot load {text}", Exception, advice="--weights takes a file"):
            state = published.get_state_dict(check_hash=True, weights_only=True)
            if name.startswith("densenet"):  # its files predate the rule against dots in names
                state = {re.sub(r"(norm|conv)\.([12])\.", r"\1\2.", k): v for k, v in state.items()}
            module.load_state_dict(state)

    def resize(image: Image.Image) -> Pixels:
        resized = functional.resize(image, steps.resize_size, steps.interpolation)
        return np.array(functional.center_crop(resized, steps.crop_size))

    framing = Framing(
        wanted.framing.size or (side, side), 3, resizer=None if wanted.framing.size else resize
    )
    if wanted.resize is not None:
        framing = replace(framing, interpolation=steps.interpolation.value)
    elif wanted.interpolation is not None and framing.resizer:
        framing = Framing((side, side), 3, resize=steps.resize_size[0])
    classes = published_classes(names) if module is usual else None
    return Loaded(
        module, framing, {"mean": steps.mean, "std": steps.std}, classes, has_weights=True
    )
