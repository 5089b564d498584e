"""Reads and writes a module's weights. Nothing in a file is ever run."""

import os
import re
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any, cast

import torch
from safetensors import safe_open
from safetensors.torch import save
from torch.nn.parameter import is_lazy

from pixelaudit.core.errors import InputError, one_line
from pixelaudit.core.files import replacing
from pixelaudit.models.checkpoints import Part, parts_of, plain_key, read_checkpoint
from pixelaudit.models.request import existing_file

# Counters and auxiliary heads play no part in a model's answers.
_FOR_TRAINING = re.compile(
    r"(.*\.)?(num_batches_tracked|total_ops|total_params)|aux\d\..*|AuxLogits\..*"
)


class OtherHeadError(InputError):
    """The weights would fit, but for their number of classes."""

    class_count: int


def load_weights(module: torch.nn.Module, weights: str | os.PathLike[str]) -> None:
    """`weights` is a file, or FILE:PART for a checkpoint that holds several networks."""
    path, chosen = _file_and_part(os.fspath(weights))
    checkpoint, slots = read_checkpoint(path), _Slots(module)
    parts = list(parts_of(checkpoint, set(slots.shapes)))
    if all(map(slots.missing, parts)):
        # A bare network's weights also fit it inside `DataParallel` or the user's own wrapper.
        slots = _Slots(module, _common_prefix(list(slots.shapes)))
        parts = list(parts_of(checkpoint, set(slots.shapes)))
    if not parts:
        raise InputError(f"{path} holds a {type(checkpoint).__name__}, not a state_dict")
    if chosen is not None:
        names = ", ".join(part.name for part in parts if slots.shared_with(part)) or "none"
        if not (parts := [part for part in parts if part.name == chosen]):
            raise InputError(f"{path} has no part {chosen!r}; those like this model are: {names}")
    fitting = [part for part in parts if not slots.missing(part) and not slots.misshapen(part)]
    if not all(slots.are_alike(fitting[0], other) for other in fitting[1:]):
        raise InputError(
            f"more than one part of {path} fits this model ({', '.join(p.name for p in fitting)}): "
            f"say which, by ending the file's name with :{fitting[0].name}"
        )
    closest = max(fitting or parts, key=lambda p: (slots.shared_with(p), -len(slots.misshapen(p))))
    try:
        # Even without a fit, the module's own hooks may know an older spelling of its keys.
        module.load_state_dict(slots.filled_from(closest, is_fit=bool(fitting)))
    except Exception as error:
        raise _misfit(path, slots, closest, error) from error


def with_weights(
    module: torch.nn.Module,
    weights: str | os.PathLike[str],
    build: Callable[[int], torch.nn.Module],
) -> torch.nn.Module:
    """A hub's `module`, or one that `build` makes for the number of classes in the weights."""
    try:
        load_weights(module, weights)
    except OtherHeadError as error:
        with torch.random.fork_rng(devices=[]):
            module = build(error.class_count)
        load_weights(module, weights)
    return module


def _file_and_part(text: str) -> tuple[Path, str | None]:
    file, _, part = text.rpartition(":")
    names_a_part = not Path(text).expanduser().is_file() and Path(file).expanduser().is_file()
    return (existing_file(file), part) if names_a_part else (existing_file(text), None)


class _Slots:
    """What a module needs, by its keys without the prefix `wrapper`."""

    def __init__(self, module: torch.nn.Module, wrapper: str = "") -> None:
        self._state, self.wrapper = module.state_dict(keep_vars=True), wrapper
        self._keys = {plain_key(key).removeprefix(wrapper): key for key in self._state}
        self.shapes = {name: _shape(self._state[key]) for name, key in self._keys.items()}
        # Safetensors stores a tied tensor under only one of its names.
        tied: dict[int, list[str]] = defaultdict(list)
        for name, key in self._keys.items():
            tied[id(self._state[key])].append(name)
        self._names = {name: [name, *tied[id(self._state[k])]] for name, k in self._keys.items()}

    def _values_in(self, part: Part) -> dict[str, Any]:
        return {
            slot: part.entries[name]
            for slot, names in self._names.items()
            for name in reversed(names)
            if name in part.entries
        }

    def shared_with(self, part: Part) -> int:
        return len(self._values_in(part))

    def missing(self, part: Part) -> list[str]:
        found = self._values_in(part)
        return [s for s in self.shapes if s not in found and not _FOR_TRAINING.fullmatch(s)]

    def misshapen(self, part: Part) -> dict[str, tuple[int, ...]]:
        shapes = {slot: _shape(value) for slot, value in self._values_in(part).items()}
        return {
            slot: shape
            for slot, shape in shapes.items()
            if shape is not None and self.shapes[slot] not in (None, shape)
        }

    def unused(self, part: Part) -> list[str]:
        return [
            name
            for name, value in part.entries.items()
            if name not in self.shapes and _shape(value) and not _FOR_TRAINING.fullmatch(name)
        ]

    def are_alike(self, one: Part, other: Part) -> bool:
        ours, theirs = self._values_in(one), self._values_in(other)
        tensors = [slot for slot in ours if slot in theirs and torch.is_tensor(ours[slot])]
        return all(torch.equal(ours[slot], theirs[slot]) for slot in tensors)

    def filled_from(self, part: Part, is_fit: bool) -> Mapping[str, Any]:
        state: Any = OrderedDict(
            (key, self._state[key]) for s, key in self._keys.items() if _FOR_TRAINING.fullmatch(s)
        )
        state |= {self._keys[slot]: value for slot, value in self._values_in(part).items()}
        state |= {self.wrapper + name: part.entries[name] for name in self.unused(part)}
        state._metadata = getattr(self._state, "_metadata", None) if is_fit else part.versions
        return cast(Mapping[str, Any], state)


def _common_prefix(keys: Sequence[str]) -> str:
    levels = zip(*(key.split(".")[:-1] for key in keys), strict=False)
    shared = takewhile(lambda names: len(set(names)) == 1, levels)
    return "".join(f"{names[0]}." for names in shared)


def _shape(value: Any) -> tuple[int, ...] | None:
    return tuple(value.shape) if torch.is_tensor(value) and not is_lazy(value) else None


def _misfit(path: Path, slots: _Slots, part: Part, error: Exception) -> InputError:
    missing, unused, misshapen = slots.missing(part), slots.unused(part), slots.misshapen(part)
    problems = [f"it lacks {slots.wrapper}{_some(missing)}"] if missing else []
    problems += [f"the model has no {_some(unused)}"] if unused else []
    problems += [
        f"its {slots.wrapper}{slot} is {shape} where the model's is {slots.shapes[slot]}"
        for slot, shape in list(misshapen.items())[:1]
    ]
    message = f"{path} does not fit this model: {'; '.join(problems) or one_line(error)}"
    rows = {shape[:1] for shape in misshapen.values()}
    is_head = len(rows) == 1 and len(misshapen) <= 4 and () not in rows
    if missing or unused or not is_head:
        return InputError(f"{message}. Give the network that these weights were trained in")
    [(count,)] = rows
    other_head = OtherHeadError(f"{message}. Build the network with {count} outputs in that layer")
    other_head.class_count = count
    return other_head


def _some(keys: Sequence[str]) -> str:
    return keys[0] + (f" and {len(keys) - 1:,} more" if keys[1:] else "")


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
