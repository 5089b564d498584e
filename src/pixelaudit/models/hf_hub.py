"""`hf:NAME`: a transformers classifier, with its own processor's resizing and normalisation."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image

from pixelaudit.core.arrays import Floats, Pixels, to_bytes
from pixelaudit.core.errors import InputError, one_line, require_extra
from pixelaudit.core.framing import Framing
from pixelaudit.models.imagenet import published_classes
from pixelaudit.models.request import Loaded, Wanted
from pixelaudit.models.weights import with_weights

_PROBE_SIDE = 256


def load(text: str, wanted: Wanted) -> Loaded:
    require_extra("hf", "transformers")
    from transformers import AutoImageProcessor, AutoModelForImageClassification

    name = text.removeprefix("hf:")
    try:
        with torch.random.fork_rng(devices=[]):
            processor = AutoImageProcessor.from_pretrained(name, trust_remote_code=wanted.trust)
            module, report = AutoModelForImageClassification.from_pretrained(
                name, trust_remote_code=wanted.trust, dtype=torch.float32, output_loading_info=True
            )
    except Exception as error:
        hint = "; --trust lets it run its own code" if "trust_remote_code" in str(error) else ""
        raise InputError(f"cannot load {text} ({one_line(error)}){hint}") from error
    if report["missing_keys"] and wanted.weights is None:
        missing = min(report["missing_keys"])
        raise InputError(f"{text} is not a trained classifier: it has no weights for {missing}")
    if wanted.weights is not None:
        module = with_weights(module, wanted.weights, partial(_with_classes, module))

    channels = getattr(module.config, "num_channels", 3)
    own = _Processor(text, processor, channels)
    framing = Framing(own.size, channels, resizer=own.resize)
    if wanted.framing.size:
        framing = replace(wanted.framing, channels=channels)
    if wanted.resize is not None and (resample := getattr(processor, "resample", None)) is not None:
        framing = replace(framing, interpolation=Image.Resampling(int(resample)).name.lower())
    names = [str(label) for _, label in sorted(module.config.id2label.items())]
    has_names = len(names) > 1 and names[0] != "LABEL_0"
    classes = published_classes(names) if has_names else None
    return Loaded(module, framing, own.preprocessing, classes, has_weights=True)


def _with_classes(module: Any, count: int) -> Any:
    module.config.num_labels = count
    return type(module)(module.config)


class _Processor:
    """Learns what a processor does to colours by showing it some, whatever its settings say."""

    def __init__(self, name: str, processor: Any, channels: int) -> None:
        self._processor, self._mode = processor, "L" if channels == 1 else "RGB"
        black, white, red = (self._flat(colour) for colour in ("black", "white", "red"))
        self._black, self._span = black, white - black
        sides = (_PROBE_SIDE, _PROBE_SIDE), (2 * _PROBE_SIDE, 3 * _PROBE_SIDE // 2)
        square, oblong = (self._run(Image.new(self._mode, size)).shape[:2] for size in sides)
        # A processor that does not resize, or does not crop, leaves the size to the images.
        self.size = square if square == oblong else None
        is_sound = len(black) == channels and bool((self._span > 0).all())
        self._bgr = is_sound and channels == 3 and bool(red[2] > (black + white)[2] / 2)
        halves = Image.new(self._mode, (_PROBE_SIDE,) * 2, (40, 90, 200) if channels == 3 else 40)
        halves.paste("white", (0, 0, _PROBE_SIDE // 3, _PROBE_SIDE))
        if is_sound:
            centre = self._levels(halves)[square[0] // 2, square[1] // 2]
            is_sound = np.allclose(centre, (40, 90, 200)[:channels], atol=0.5)
        if not is_sound:
            raise InputError(
                f"the processor of {name} does more to colours than scale and shift them: "
                "put the model and that step in one module, and give file.py:factory"
            )
        std = (1 / self._span).round(6)
        mean = (-black / self._span).round(6) + 0.0
        self.preprocessing = {"mean": mean, "std": std, "scale": 1, "bgr": self._bgr}

    def resize(self, image: Image.Image) -> Pixels:
        return np.ascontiguousarray(to_bytes(self._levels(image)))

    def _levels(self, image: Image.Image) -> Floats:
        levels: Floats = (self._run(image) - self._black) / self._span * 255
        return levels[..., ::-1] if self._bgr else levels

    def _flat(self, colour: str) -> Floats:
        values = self._run(Image.new(self._mode, (_PROBE_SIDE,) * 2, colour))
        centre: Floats = values[len(values) // 2, values.shape[1] // 2].astype(float)
        return centre

    def _run(self, image: Image.Image) -> Floats:
        values: Floats = self._processor(image, return_tensors="pt")["pixel_values"][0].numpy()
        return values.transpose(1, 2, 0)
