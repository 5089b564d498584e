"""Which adapter reads which kind of source. Each is imported only when it is needed."""

import sys
import zipfile
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

from pixelaudit.core.errors import InputError, as_input_error
from pixelaudit.core.impostors import require_no_impostor
from pixelaudit.models.request import Loaded, Wanted

FORMS = (
    "a model is file.py:factory, timm:NAME, torchvision:NAME, hf:NAME, zoo:NAME, an .onnx, "
    ".keras, .h5, .tflite, .pt2 or TorchScript file, or a URL; "
    "in Python, also a module or a callable"
)
HUBS = {"timm:": "timm_hub", "torchvision:": "torchvision_hub", "hf:": "hf_hub", "zoo:": "zoo"}
URLS = dict.fromkeys(("http://", "https://", "grpc://", "grpcs://"), "served")
FILES = {
    ".onnx": "onnx_file",
    ".keras": "keras_file",
    ".h5": "keras_file",
    ".hdf5": "keras_file",
    ".pt2": "exported",
    ".tflite": "tflite_file",
}
_WEIGHTS_ALONE = (".pt", ".pth", ".ckpt", ".bin", ".pkl", ".safetensors")


def from_text(text: str, wanted: Wanted) -> Loaded:
    adapters = [name for start, name in (HUBS | URLS).items() if text.startswith(start)]
    if adapter := adapters[0] if adapters else _adapter_for(Path(text).expanduser()):
        loaded: Loaded = import_module(f"pixelaudit.models.{adapter}").load(text, wanted)
        return loaded
    if text.lower().endswith(_WEIGHTS_ALONE):
        raise InputError(
            f"{text} is weights, or a pickle, which is never loaded: name the network that they "
            "fit, such as net.py:build or timm:NAME, and give this file with --weights"
        )
    from pixelaudit.models.factory import call_factory

    network, files = call_factory(text, FORMS)
    return replace(from_object(network, text, wanted), code_files=files)


def _adapter_for(path: Path) -> str | None:
    require_no_impostor(path)
    if (path / "saved_model.pb").is_file():
        return "keras_file"
    return FILES.get(path.suffix.lower()) or ("torchscript" if is_torchscript(path) else None)


def is_torchscript(path: Path) -> bool:
    """It goes by the same suffixes as weights do."""
    if not zipfile.is_zipfile(path):
        return False
    with as_input_error(f"{path} is damaged", zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return any(name.endswith("/constants.pkl") for name in archive.namelist())


def from_object(network: Any, name: str, wanted: Wanted) -> Loaded:
    libraries = [sys.modules[name] for name in ("keras", "tf_keras") if name in sys.modules]
    if any(isinstance(network, library.Model) for library in libraries):
        from pixelaudit.models.keras_file import adapt

        return adapt(network, name, wanted)
    return Loaded(network, wanted.framing, layout=wanted.layout)
