"""Finds the ways to read a tensor that a recording of ATen calls does not see."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pixelaudit.graph.capture import Forward

_EXITS = {"numpy", "tolist", "__array__", "__dlpack__", "data_ptr", "untyped_storage"}


def leaves_pytorch(forward: Forward, images: Tensor) -> bool:
    """If so, it may branch on an image's values where its graph does not."""
    with torch.no_grad(), _Calls() as calls:
        forward(images)
    return not _EXITS.isdisjoint(calls.names)


class _Calls(TorchFunctionMode):
    def __init__(self) -> None:
        self.names: set[str] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.names.add(getattr(func, "__name__", ""))
        return func(*args, **(kwargs or {}))
