"""A simplified graph as a function that autograd can follow, with no gradients for weights."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from pixelaudit.cone.dense import reuse_memory
from pixelaudit.cone.graph import Graph, Node, Program, in_order
from pixelaudit.cone.layers import Conv, TiledConv, channels_last, fastest_conv
from pixelaudit.cone.toom_cook import Workspace

_SQUASHES = {"softmax", "_softmax", "log_softmax", "_log_softmax"}


@dataclass(frozen=True)
class _BothWays:
    """A stride-1 convolution's gradient is a convolution too, and can be tiled as well."""

    there: TiledConv
    back: Conv | TiledConv

    def __call__(self, input: torch.Tensor) -> torch.Tensor:
        output: torch.Tensor = _Tiled.apply(input, self)
        return output


class _Tiled(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, input: torch.Tensor, layer: _BothWays) -> torch.Tensor:
        context.layer = layer
        return channels_last(layer.there(input)).detach()

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None]:
        return channels_last(context.layer.back(gradients[0])), None


def differentiable(graph: Graph, batch: int) -> Callable[[torch.Tensor], torch.Tensor]:
    """`batch` is the size to choose kernels for."""
    new: dict[Node, Node] = {}
    workspace = Workspace()
    for old in in_order([graph.output]):
        node = new[old] = old if old.op is None else old.rewired(new.__getitem__)
        if isinstance(conv := old.op, Conv):
            there, _ = fastest_conv(conv, old.first.shape[2:], batch, workspace)
            if isinstance(there, TiledConv) and all(s.padding < s.extent for s in conv.footprints):
                back, _ = fastest_conv(_transposed(conv), old.shape[2:], batch, workspace)
                node.op = _BothWays(there, back)
    program = Program([new[graph.output]])
    reuse_memory(program.nodes, _BothWays, for_autograd=True)
    return lambda images: program.run({graph.image: images, graph.count: len(images)})[0]


def _transposed(conv: Conv) -> Conv:
    weight = channels_last(conv.weight.transpose(0, 1).flip(2, 3))
    flipped = replace(conv, weight=weight, bias=weight.new_zeros(len(weight)))
    return flipped.padded(*(step.extent - 1 - step.padding for step in conv.footprints))


def before_squashing(graph: Graph) -> Graph | None:
    """The graph without its final softmax or sigmoid, which saturate. None if it has none."""
    last = graph.output
    while last.name in ("squeeze", "flatten", "reshape", "unsqueeze"):
        last = last.first
    classes = last.shape[1] if len(last.shape) > 1 else 1
    is_softmax = last.name in _SQUASHES and last.args["dim"] % len(last.shape) == 1
    if is_softmax or (last.name == "sigmoid" and classes == 1):
        return replace(graph, output=last.first)
    return None
