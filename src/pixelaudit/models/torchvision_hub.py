"""`torchvision:NAME` or `torchvision:NAME.WEIGHTS`, with its own preprocessing and class names."""

import re
from difflib import get_close_matches
from typing import Any

import numpy as np
import torch
import torchvision
from PIL import Image
from torchvision.transforms import functional

from pixelaudit.core.arrays import Pixels
from pixelaudit.core.errors import InputError, one_line
from pixelaudit.core.framing import Framing
from pixelaudit.models.imagenet import published_classes
from pixelaudit.models.request import Loaded, Wanted

# As torchvision builds these when it loads their published weights.
_AS_PUBLISHED = {"transform_input": True, "init_weights": False, "aux_logits": True}


def load(text: str, wanted: Wanted) -> Loaded:
    name, _, version = text.removeprefix("torchvision:").partition(".")
    known = torchvision.models.list_models(torchvision.models)
    if name not in known:
        close = get_close_matches(name, known, n=1)
        hint = f"; did you mean {close[0]!r}?" if close else ""
        raise InputError(f"torchvision has no classifier {name!r}{hint}")
    versions = torchvision.models.get_model_weights(name).__members__
    if (published := versions.get(version.upper() or "DEFAULT")) is None:
        raise InputError(f"the weights of torchvision's {name} are {', '.join(versions)}")
    steps, names = published.transforms(), published.meta["categories"]
    side = steps.crop_size[0]

    options: dict[str, Any] = dict(_AS_PUBLISHED) if name in ("inception_v3", "googlenet") else {}
    options |= {"image_size": side} if name.startswith("vit_") else {}
    with torch.random.fork_rng(devices=[]):
        module = torchvision.models.get_model(
            name, num_classes=len(wanted.classes or names), **options
        )
    if wanted.weights is None:
        try:
            state = published.get_state_dict(check_hash=True, weights_only=True)
            if name.startswith("densenet"):  # its files predate the rule against dots in names
                state = {re.sub(r"(norm|conv)\.([12])\.", r"\1\2.", k): v for k, v in state.items()}
            module.load_state_dict(state)
        except Exception as error:
            raise InputError(
                f"cannot load {text} ({one_line(error)}): --weights takes a file"
            ) from error

    def resize(image: Image.Image) -> Pixels:
        resized = functional.resize(image, steps.resize_size, steps.interpolation)
        return np.array(functional.center_crop(resized, steps.crop_size))

    framing = Framing(
        wanted.framing.size or (side, side), 3, resizer=None if wanted.framing.size else resize
    )
    return Loaded(module, framing, {"mean": steps.mean, "std": steps.std}, published_classes(names))
