"""Which adapter reads which kind of source. Each is imported only when it is needed."""

import sys
from dataclasses import replace
from importlib import import_module
from typing import Any

from pixelaudit.core.errors import InputError
from pixelaudit.models.request import Loaded, Wanted

FORMS = (
    "a model is file.py:factory, timm:NAME, torchvision:NAME, hf:NAME, zoo:NAME, an .onnx, "
    ".keras, .h5 or .pt2 file, or a URL; in Python, also a module or a callable"
)
HUBS = {"timm:": "timm_hub", "torchvision:": "torchvision_hub", "hf:": "hf_hub", "zoo:": "zoo"}
URLS = {"http://": "served", "https://": "served"}
FILES = {
    ".onnx": "onnx_file",
    ".keras": "keras_file",
    ".h5": "keras_file",
    ".hdf5": "keras_file",
    ".pt2": "exported",
}
_WEIGHTS_ALONE = (".pt", ".pth", ".ckpt", ".bin", ".pkl", ".safetensors")


def from_text(text: str, wanted: Wanted) -> Loaded:
    adapters = [name for start, name in (HUBS | URLS).items() if text.startswith(start)]
    adapters += [name for suffix, name in FILES.items() if text.lower().endswith(suffix)]
    if adapters:
        loaded: Loaded = import_module(f"pixelaudit.models.{adapters[0]}").load(text, wanted)
        return loaded
    if text.lower().endswith(_WEIGHTS_ALONE):
        raise InputError(
            f"{text} is weights, or a pickle, which is never loaded: name the network that they "
            f"fit, as in net.py:build --weights {text}"
        )
    from pixelaudit.models.factory import call_factory

    network, files = call_factory(text, FORMS)
    return replace(from_object(network, text, wanted), code_files=files)


def from_object(network: Any, name: str, wanted: Wanted) -> Loaded:
    if "keras" in sys.modules and isinstance(network, sys.modules["keras"].Model):
        from pixelaudit.models.keras_file import adapt

        return adapt(network, name, wanted)
    return Loaded(network, wanted.framing, layout=wanted.layout)
