"""Reads and writes a module's weights. Nothing in a file is ever run."""

import os
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save

from pixelaudit.core.errors import InputError, as_input_error, one_line
from pixelaudit.core.files import replacing, require_modest_archive
from pixelaudit.models.request import existing_file

# Where training checkpoints usually keep the weights.
_NESTS = ("state_dict", "model_state_dict", "model", "net")


def load_weights(module: torch.nn.Module, weights: str | os.PathLike[str]) -> None:
    path = existing_file(os.fspath(weights))
    state = _read(path)
    for key in _NESTS:
        if isinstance(state, Mapping) and isinstance(state.get(key), Mapping):
            state = state[key]
    if not isinstance(state, Mapping):
        raise InputError(f"{path} holds a {type(state).__name__}, not a state_dict")
    for prefix in ("module.", "_orig_mod."):  # left by DataParallel and torch.compile
        if not any(key.startswith(prefix) for key in module.state_dict()):
            state = {str(key).removeprefix(prefix): value for key, value in state.items()}
    with as_input_error(f"{path} does not fit this model", RuntimeError):
        module.load_state_dict(state)


def require_safetensors(path: Path) -> None:
    if path.suffix != ".safetensors":
        raise InputError(f"the weights' file must end in .safetensors, unlike {path}")


def save_weights(
    path: Path, state: Mapping[str, torch.Tensor], like: str | None = None, **metadata: str
) -> None:
    """With the metadata of the file `like`, which may say what input the weights take."""
    if like is not None and like.endswith(".safetensors"):
        with safe_open(like, "pt") as file:
            metadata = (file.metadata() or {}) | metadata
    # Copies, since the format has no way to say that two names share a tensor.
    tensors = {name: t.detach().cpu().contiguous().clone() for name, t in state.items()}
    with replacing(path) as draft:
        draft.write_bytes(save(tensors, metadata))


def _read(path: Path) -> Any:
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
