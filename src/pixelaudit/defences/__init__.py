"""Defences, which filter an image before the model sees it, and detectors, which flag it."""

import json
import os
from pathlib import Path

from pixelaudit.core.errors import MALFORMED, as_input_error
from pixelaudit.core.settings import read_settings
from pixelaudit.defences.detectors import (
    Classifier,
    Detector,
    Disagreement,
    FeatureSqueezing,
    IsolatedPixel,
    MidpointShift,
    RangeGap,
    ZeroCount,
)
from pixelaudit.defences.filters import BitDepth, Defence, Gaussian, Jpeg, Median, Repair
from pixelaudit.defences.masking import MaskDisagreement, Masking

__all__ = [
    "DEFENCES",
    "DETECTORS",
    "BitDepth",
    "Defence",
    "Detector",
    "Disagreement",
    "FeatureSqueezing",
    "Gaussian",
    "IsolatedPixel",
    "Jpeg",
    "MaskDisagreement",
    "Masking",
    "Median",
    "MidpointShift",
    "RangeGap",
    "Repair",
    "ZeroCount",
    "load_detector",
    "parse",
]

DEFENCES: dict[str, type[Defence]] = {
    defence.name: defence for defence in (BitDepth, Median, Gaussian, Jpeg, Repair, Masking)
}
DETECTORS: dict[str, type[Detector]] = {
    kind.name: kind
    for kind in (
        *(RangeGap, MidpointShift, ZeroCount),
        *(Disagreement, FeatureSqueezing, IsolatedPixel, MaskDisagreement),
    )
}


def parse(text: str | Defence) -> Defence:
    return text if isinstance(text, Defence) else read_settings(text, DEFENCES, "defence")[0]


def load_detector(path: str | os.PathLike[str], **models: Classifier) -> Detector:
    """A saved detector. One that asks models gets them again, as `model=` and `other=`."""
    with as_input_error(f"cannot load a detector from {path}", *MALFORMED):
        settings = json.loads(Path(path).read_bytes())
        threshold = settings.pop("threshold")
        threshold = None if threshold is None else float(threshold)
        kind = DETECTORS[settings.pop("detector")]
        return kind(threshold=threshold, **settings, **kind.models_among(models))
