"""A simplified graph as a function that autograd can follow, with no gradients for weights."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from pixelaudit.cone.dense import reuse_memory
from pixelaudit.cone.graph import Graph, Node, Program, in_order, users_of
from pixelaudit.cone.layers import Conv, WinogradConv, channels_last, fastest_conv
from pixelaudit.cone.packed import PackedConv, can_pack
from pixelaudit.cone.winograd import Workspace

_KEEPS_ORDER = {"squeeze", "flatten", "reshape", "unsqueeze", "log", "exp"}
_SQUASHES = {"softmax", "_softmax", "log_softmax", "_log_softmax"}


class _Unit:
    """A convolution, an addition and a ReLU, with the fastest kernel in each direction."""

    def __init__(self, node: Node, batch: int, workspace: Workspace) -> None:
        assert isinstance(node.op, Conv)
        self._conv, self._input_shape = node.op, node.first.shape[1:]
        self._batch, self._workspace = batch, workspace
        self._there = self._kernel(node.op, self._input_shape, has_bias=True)
        self._back = None
        # At stride 1 the gradient is a convolution too, so it gets the same kernels.
        steps = node.op.footprints
        if node.op.groups == 1 and all(s.stride == 1 and s.padding < s.extent for s in steps):
            self._back = self._kernel(_transposed(node.op), node.shape[1:], has_bias=False)
        self.has_relu = False

    def _kernel(
        self, conv: Conv, shape: tuple[int, ...], has_bias: bool
    ) -> PackedConv | WinogradConv:
        layer, _ = fastest_conv(conv, shape[1:], self._batch, self._workspace)
        if isinstance(layer, WinogradConv):
            return layer
        return PackedConv(conv, (self._batch, *shape), has_bias)

    def __call__(self, input: Tensor, other: Tensor | None = None) -> Tensor:
        output: Tensor = _Through.apply(self, input, other)
        return output

    def forward(self, input: Tensor, other: Tensor | None) -> Tensor:
        if isinstance(self._there, PackedConv):
            return self._there(input, other, self.has_relu)
        output = channels_last(self._there(input)).detach()
        output = output if other is None else output.add_(other)
        return output.relu_() if self.has_relu else output

    def backward(self, gradient: Tensor) -> Tensor:
        if self._back is not None:
            return channels_last(self._back(gradient))
        _, stride, padding, dilation = zip(*self._conv.footprints, strict=True)
        # Only its shape and layout are read.
        unread = gradient.new_empty(len(gradient), *self._input_shape[1:], self._input_shape[0])
        input: Tensor = torch.ops.aten.convolution_backward.default(
            gradient, unread.permute(0, 3, 1, 2), self._conv.weight, None, stride, padding,
            dilation, False, (0, 0), self._conv.groups, (True, False, False),
        )[0]  # fmt: skip
        return input


class _Through(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, unit: _Unit, input: Tensor, other: Tensor | None) -> Tensor:
        context.unit, output = unit, unit.forward(input, other)
        context.save_for_backward(*[output] * unit.has_relu)
        return output

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[None, Tensor | None, Tensor | None]:
        [gradient], (_, for_input, for_other) = gradients, context.needs_input_grad
        for output in context.saved_tensors:
            gradient = torch.ops.aten.threshold_backward.default(gradient, output, 0)
        through = context.unit.backward(gradient) if for_input else None
        return None, through, gradient if for_other else None


def differentiable(graph: Graph, batch: int) -> Callable[[Tensor], Tensor]:
    """`batch` is the size to choose kernels for."""
    nodes, workspace = in_order([graph.output]), Workspace()
    users = users_of(nodes)
    new: dict[Node, Node] = {}
    unfinished: set[Node] = set()  # units that can take in the one call that reads them
    for old in nodes:
        node = old if old.op is None else old.rewired(new.__getitem__)
        unit = next((source for source in node.inputs[::-1] if source in unfinished), None)
        if isinstance(old.op, Conv) and can_pack(old.op):
            node.op = _Unit(old, batch, workspace)
        elif unit and old.name == "relu":
            assert isinstance(unit.op, _Unit)
            node, unit.op.has_relu = unit, True
        elif unit and _is_plain_sum(old) and "other" not in unit.args:
            [unit.args["other"]] = (source for source in node.inputs if source is not unit)
            node = unit
        new[old] = node
        unfinished.discard(node)
        if isinstance(node.op, _Unit) and not node.op.has_relu and len(users[old]) == 1:
            unfinished.add(node)
    program = Program([new[graph.output]])
    reuse_memory(program.nodes, for_autograd=True)
    return lambda images: program.run({graph.image: images, graph.count: len(images)})[0]


def _is_plain_sum(node: Node) -> bool:
    shapes = [source.shape for source in node.inputs]
    return node.name == "add" and node.args["alpha"] == 1 and shapes == [node.shape] * 2


def _transposed(conv: Conv) -> Conv:
    weight = channels_last(conv.weight.transpose(0, 1).flip(2, 3))
    flipped = replace(conv, weight=weight, bias=weight.new_zeros(len(weight)))
    return flipped.padded(*(step.extent - 1 - step.padding for step in conv.footprints))


def before_squashing(graph: Graph) -> Graph | None:
    """The graph without its final softmax or sigmoid, which saturate. None if it has none."""
    last = graph.output
    while last.name in _KEEPS_ORDER or _is_complement_pair(last):
        last = last.inputs[-1]
    classes = last.shape[1] if len(last.shape) > 1 else 1
    is_softmax = last.name in _SQUASHES and last.args["dim"] % len(last.shape) == 1
    if is_softmax or (last.name == "sigmoid" and classes == 1):
        return replace(graph, output=last.first)
    return None


def _is_complement_pair(node: Node) -> bool:
    """Whether it is `cat([1 - p, p])`, or the same by `stack`."""
    if node.name != "cat" or len(node.inputs) != 2:
        return False
    rest, own = (part.first if part.name == "unsqueeze" else part for part in node.inputs)
    return rest.name == "rsub" and rest.first is own and rest.args["other"] == 1
