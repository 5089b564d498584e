"""Reads a checkpoint without running code, and finds the parts of it that could fit a module."""

import pickle
import re
from collections import Counter, OrderedDict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from pixelaudit.core.errors import InputError, one_line
from pixelaudit.core.files import require_modest_archive
from pixelaudit.core.impostors import require_no_impostor
from pixelaudit.models.sources import is_torchscript

# What training scripts save beside their weights, by module.
_COMPANIONS = {
    "argparse": "Namespace",
    "builtins": "dict float frozenset int list range slice str tuple bool",
    "collections": "defaultdict",
    "datetime": "date datetime timedelta timezone",
    "numpy": "dtype ndarray",
    "numpy._core.multiarray": "_reconstruct scalar",
    "numpy.core.multiarray": "_reconstruct scalar",
    "omegaconf.base": "ContainerMetadata Metadata",
    "omegaconf.dictconfig": "DictConfig",
    "omegaconf.listconfig": "ListConfig",
    "omegaconf.nodes": "AnyNode BooleanNode FloatNode IntegerNode StringNode",
    "pathlib": "Path PosixPath PurePosixPath PureWindowsPath WindowsPath",
    "pathlib._local": "Path PosixPath PurePosixPath PureWindowsPath WindowsPath",
    "torch.torch_version": "TorchVersion",
    "types": "SimpleNamespace",
    "typing": "Any",
}
_DICTIONARIES = (
    "easydict.EasyDict",
    "lightning.fabric.utilities.data.AttributeDict",
    "lightning.pytorch.utilities.parsing.AttributeDict",
    "lightning_fabric.utilities.data.AttributeDict",
    "pytorch_lightning.utilities.parsing.AttributeDict",
    "yacs.config.CfgNode",
)
_DEEPEST = 4


class _Companion:
    """Is built in place of each companion, so that none of their own code runs."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


_ALLOWED: list[Any] = [
    *((_Companion, f"{home}.{n}") for home, names in _COMPANIONS.items() for n in names.split()),
    *((OrderedDict, name) for name in _DICTIONARIES),
]


@dataclass(frozen=True)
class Part:
    """The entries of one dictionary in a checkpoint whose keys share a prefix."""

    name: str
    entries: dict[str, Any]  # without the prefix
    versions: Any = None  # of its layers, which `load_state_dict` needs for an older one


def read_checkpoint(path: Path) -> Any:
    require_no_impostor(path)
    require_modest_archive(path)
    if is_torchscript(path):
        raise InputError(f"{path} is a whole TorchScript model: give it as the model, with --trust")
    try:
        if path.suffix.lower() == ".safetensors":
            return load_file(path)
        # Leaving the context would take away what the caller had allowed for itself.
        added = [one for one in _ALLOWED if one not in torch.serialization.get_safe_globals()]
        with torch.serialization.safe_globals(added):
            return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        found = re.search(r"GLOBAL (\S+)", str(error))
        what = f"holds a pickled {found[1]}" if found else "is not a file of plain tensors"
        raise InputError(
            f"{path} {what}, and loading that could run code: save the model's state_dict() alone"
        ) from error
    except Exception as error:
        raise InputError(f"{path} is not a readable weights file ({one_line(error)})") from error


def plain_key(key: str) -> str:
    """`torch.compile` leaves its mark wherever it wrapped a layer."""
    return key.replace("_orig_mod.", "")


def parts_of(checkpoint: Any, keys: set[str]) -> Iterator[Part]:
    """Each dictionary, under the prefixes that give it the most of these keys."""
    for place, found in _dictionaries(checkpoint, ()):
        entries = {plain_key(key): value for key, value in found.items() if isinstance(key, str)}
        prefixes = Counter(
            key[:start]
            for key in entries
            for start in (0, *(dot.end() for dot in re.finditer(r"\.", key)))
            if key[start:] in keys
        )
        most = max(prefixes.values(), default=0)
        for prefix in [prefix for prefix, count in prefixes.items() if count == most] or [""]:
            own = {k.removeprefix(prefix): v for k, v in entries.items() if k.startswith(prefix)}
            name = ".".join([*place, prefix]).strip(".") or "."
            yield Part(name, own, None if prefix else getattr(found, "_metadata", None))


def _dictionaries(
    content: Any, place: tuple[str, ...]
) -> Iterator[tuple[tuple[str, ...], Mapping[Any, Any]]]:
    """Those that hold a tensor, with the keys that lead to each."""
    if len(place) > _DEEPEST or not isinstance(content, Mapping | list | tuple):
        return
    if isinstance(content, Mapping) and any(map(torch.is_tensor, content.values())):
        yield place, content
    for key, inner in content.items() if isinstance(content, Mapping) else enumerate(content):
        yield from _dictionaries(inner, (*place, str(key)))
