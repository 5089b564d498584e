"""The fastest form of each call on whole maps, and an estimate of what calls cost."""

import math
from collections.abc import Callable, Sequence

import torch

from pixelaudit.graph.capture import CAPTURE_BATCH
from pixelaudit.graph.cone.sparse import SparseConv, pointwise
from pixelaudit.graph.layers import Conv, ImpulseConv, affine, fastest_conv
from pixelaudit.graph.program import Graph, Node, in_order, users_of
from pixelaudit.graph.winograd import MEMORY_COST, WinogradConv, Workspace

aten = torch.ops.aten
_CONVOLUTIONS = (Conv, ImpulseConv, SparseConv, WinogradConv)
_IN_PLACE = {
    aten.relu.default: aten.relu_.default,
    aten.relu6.default: aten.relu6_.default,
    aten.hardtanh.default: aten.hardtanh_.default,
    aten.hardswish.default: aten.hardswish_.default,
    aten.leaky_relu.default: aten.leaky_relu_.default,
    aten.silu.default: aten.silu_.default,
    aten.add.Tensor: aten.add_.Tensor,
}


def numbers_per_image(node: Node) -> float:
    return math.prod(node.shape) / CAPTURE_BATCH


def plain_cost(node: Node) -> float:
    """Time for one image, in multiply-adds, of a call made as it stands."""
    written = numbers_per_image(node)
    if isinstance(node.op, Conv):
        return node.op.cost(*node.first.shape[2:]) + written * MEMORY_COST / 2
    if node.name == "linear" and isinstance(node.first, Node):
        return written * (int(node.first.shape[-1]) + MEMORY_COST / 2)
    return written * MEMORY_COST / 2


def whole_cost(graph: Graph) -> float:
    return sum(map(plain_cost, in_order([graph.output])))


class DenseRewriter:
    """Chooses kernels, and adds up the cost and the largest tensor of all that it has seen."""

    def __init__(self, batch: int, must_cost: float | None = None) -> None:
        """`batch` is the size to choose kernels for."""
        self._must_cost = must_cost
        self._batch, self._workspace = batch, Workspace()
        self.cost = 0.0
        self.largest = 1.0

    def charge(self, node: Node, share: float = 1.0) -> None:
        self.cost += plain_cost(node) * share
        self.largest = max(self.largest, numbers_per_image(node) * share)

    def conv(self, conv: Conv, size: tuple[int, int]) -> Conv | WinogradConv:
        layer, cost = fastest_conv(conv, size, self._batch, self._workspace, self._must_cost)
        rows, columns = conv.footprints
        written = rows.outputs(size[0]) * columns.outputs(size[1]) * len(conv.weight)
        self.cost += cost + written * MEMORY_COST / 2
        self.largest = max(self.largest, written)
        return layer

    def rewrite(self, node: Node, source_of: Callable[[Node], Node]) -> Node:
        new = node.rewired(source_of)
        if isinstance(node.op, Conv):
            new.op = self.conv(node.op, node.first.shape[2:])
        else:
            self.charge(node)
        return new

    def rewrite_all(self, graph: Graph) -> Node:
        new: dict[Node, Node] = {}
        for node in in_order([graph.output]):
            new[node] = node if node.op is None else self.rewrite(node, new.__getitem__)
        return new[graph.output]


def reuse_memory(nodes: Sequence[Node], for_autograd: bool = False) -> None:
    """Let activations and additions overwrite a fresh result that nothing else reads."""
    users = users_of(nodes)
    fresh: set[Node] = set()
    for node in nodes:
        layer = getattr(node.op, "__self__", node.op)
        if node.op in _IN_PLACE:
            source = node.first
            if source in fresh and len(users[source]) == 1 and source.shape == node.shape:
                node.op = _IN_PLACE[node.op]
            if not for_autograd or node.name in ("add", "add_"):  # it keeps activations' results
                fresh.add(node)
        elif isinstance(layer, _CONVOLUTIONS) or node.op in (affine, pointwise):
            fresh.add(node)
