"""A first audit that needs no files: ResNet-18 on the photographs in scikit-image."""

import os

from skimage import data

from pixelaudit.api.audit import audit
from pixelaudit.api.result import Result
from pixelaudit.data import Dataset
from pixelaudit.models import load_model

MODEL = "timm:resnet18.a1_in1k"
ATTACKS = ("pixel-grad:pixels=min,queries=600",)


def photographs() -> Dataset:
    """Those whose subject is among ImageNet's classes."""
    photos = {
        "cat": data.chelsea(),
        "coffee": data.coffee(),
        "motorcycle": data.stereo_motorcycle()[0],
    }
    return Dataset("scikit-image's photographs", list(photos), list(photos.values()).__getitem__, 3)


def demo(out: str | os.PathLike[str] | None = None) -> Result:
    return audit(load_model(MODEL), photographs(), attacks=ATTACKS, out=out)
