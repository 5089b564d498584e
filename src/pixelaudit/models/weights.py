"""Loads weights into a module without running anything in the file."""

import os
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from pixelaudit.core.errors import InputError, one_line
from pixelaudit.core.limits import require_modest_archive

# Where training checkpoints usually keep the weights.
_NESTS = ("state_dict", "model_state_dict", "model", "net")


def load_weights(module: torch.nn.Module, weights: str | os.PathLike[str]) -> None:
    path = Path(weights).expanduser()
    state = _read(path)
    for key in _NESTS:
        if isinstance(state, Mapping) and isinstance(state.get(key), Mapping):
            state = state[key]
    if not isinstance(state, Mapping):
        raise InputError(f"{path} holds a {type(state).__name__}, not a state_dict")
    for prefix in ("module.", "_orig_mod."):  # left by DataParallel and torch.compile
        if not any(key.startswith(prefix) for key in module.state_dict()):
            state = {str(key).removeprefix(prefix): value for key, value in state.items()}
    try:
        module.load_state_dict(state)
    except RuntimeError as error:
        raise InputError(f"{path} does not fit this model ({one_line(error)})") from error


def _read(path: Path) -> Any:
    if not path.is_file():
        raise InputError(f"{path} does not exist")
    require_modest_archive(path)
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{path} is not a file of plain tensors, and loading anything else could run code: "
            "save the model's state_dict() instead"
        ) from error
    except Exception as error:
        raise InputError(f"{path} is not a readable weights file ({one_line(error)})") from error
