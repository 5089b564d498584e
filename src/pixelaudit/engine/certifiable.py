"""Which models a certificate can be given for."""

import numpy as np

from pixelaudit.core.arrays import Pixels
from pixelaudit.core.errors import ModelError
from pixelaudit.core.logits import TOLERANCE, disagreement
from pixelaudit.core.threat import L0
from pixelaudit.models import Model
from pixelaudit.oracle.probes import cloudy_image

_PROBES = 6


def why_not_certifiable(model: Model, image: Pixels, pixels: float) -> str:
    """It goes on from "... cannot be certified, because", and is empty if the model can be."""
    if not model.rule.gives_one_class:
        return "a certificate is for one class, and it gives several labels or its top few"
    advice = f"give it the defence masking:pixels={pixels:g}"
    if model.masking is None and (pixels > 1 or image.shape[2] > 1):
        return f"without masking, only one pixel of a grey image has few enough values: {advice}"
    if model.masking is not None and pixels > model.masking.pixels:
        return (
            f"its masking holds against {L0(model.masking.pixels)} and no more: "
            f"use masking:pixels={pixels:g} in its place"
        )
    if model.is_random:
        return "it is random, so one answer says nothing about the next"
    try:
        is_steady = not model.asks_alone and _is_steady(model, image)
    except ModelError as error:
        return f"it fails on some images ({error})"
    if not is_steady:
        return (
            "its scores for an image depend on the rest of the batch, or differ from call to call. "
            "Half precision can cause that too"
        )
    return ""


def _is_steady(model: Model, image: Pixels) -> bool:
    """An audit bears a slight effect of the batch, or slight noise, and a proof does not."""
    rng, bare = np.random.default_rng(0), model.bare
    probes = np.stack(
        [image, image // 3, *(cloudy_image(image.shape, rng) for _ in range(_PROBES))]
    )
    alone = np.concatenate([bare.logits(probe[None]) for probe in probes])
    return disagreement(bare.logits(probes), alone) <= TOLERANCE
