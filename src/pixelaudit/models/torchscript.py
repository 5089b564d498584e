"""A TorchScript archive: scripted, traced or frozen."""

import warnings
from typing import Any

import torch

from pixelaudit.core.errors import InputError, as_input_error
from pixelaudit.core.files import require_modest_archive
from pixelaudit.models.request import Loaded, Wanted, existing_file

# The place of each call's argument that says whether it is training.
_TRAINING_FLAGS = {"aten::batch_norm": 5, "aten::dropout": 2, "aten::dropout_": 2}


def load(text: str, wanted: Wanted) -> Loaded:
    path = existing_file(text)
    if not wanted.trust:
        raise InputError(f"{path} is TorchScript, which is code: add --trust if it is yours")
    require_modest_archive(path)
    with (
        as_input_error(f"{path} is not a readable TorchScript archive", Exception),
        warnings.catch_warnings(action="ignore"),  # PyTorch has deprecated the format
    ):
        module = torch.jit.load(path, map_location="cpu")  # type: ignore[no-untyped-call]
        graph = module.inlined_graph
    if any(map(_is_training, graph.nodes())):
        raise InputError(f"{path} was traced in training mode: trace it again after .eval()")
    return Loaded(module, wanted.framing, layout=wanted.layout)


def _is_training(node: Any) -> bool:
    place = _TRAINING_FLAGS.get(node.kind())
    return place is not None and node.inputsAt(place).toIValue() is True
