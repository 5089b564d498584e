"""Keras keeps channels last, and turns each map round for every convolution. This undoes that.

A turn to channels-last is pushed past each call that does not care, until a turn back cancels it.
"""

from typing import Any

import torch

from pixelaudit.graph.locality import is_pointwise
from pixelaudit.graph.program import Graph, Node, in_order

_TO_LAST, _TO_FIRST = [0, 2, 3, 1], [0, 3, 1, 2]


def channels_first(graph: Graph) -> Graph:
    new: dict[Node, Node] = {}
    for old in in_order([graph.output]):
        new[old] = old if old.op is None else _past_the_turn(old.rewired(new.__getitem__))
    return Graph(graph.image, graph.count, new[graph.output])


def _is_turn(node: Node, order: list[int]) -> bool:
    return node.name == "permute" and [dim % 4 for dim in node.args["dims"]] == order


def _past_the_turn(node: Node) -> Node:
    if not node.inputs or not all(_is_turn(source, _TO_LAST) for source in node.inputs):
        return node
    inner = node.rewired(lambda turn: turn.first)
    if _is_turn(node, _TO_FIRST):
        return inner.inputs[0]
    args = inner.args
    if node.name == "mean" and sorted(dim % 4 for dim in args.get("dim") or []) == [1, 2]:
        args["dim"] = [2, 3]
    elif node.name in ("cat", "slice") and node.inputs == node.args.get("tensors", [node.first]):
        args["dim"] = _TO_LAST[args["dim"]]
    elif (
        node.name == "matmul"
        and isinstance(args["other"], torch.Tensor)
        and args["other"].ndim == 2
    ):
        # How Keras computes a 1x1 convolution.
        settings = {"bias": None, "stride": 1, "padding": 0, "dilation": 1, "groups": 1}
        weight = args["other"].T[..., None, None]
        inner = Node(
            torch.ops.aten.conv2d.default, {"input": inner.first, "weight": weight, **settings}
        )
    elif node.name in ("pad", "constant_pad_nd") and args.get("mode", "constant") == "constant":
        pad = [*args["pad"], *[0] * 8]
        if any(pad[6:]):
            return node
        args["pad"] = pad[2:6] + pad[:2]
    elif (is_pointwise(node) or node.name == "contiguous") and len(node.shape) == 4:
        inner.args = {name: _turned(value) for name, value in args.items()}
    else:
        return node
    if len(node.shape) != 4:
        return inner
    inner.shape = tuple(node.shape[dim] for dim in _TO_FIRST)
    return Node(torch.ops.aten.permute.default, {"self": inner, "dims": _TO_LAST}, node.shape)


def _turned(value: Any) -> Any:
    if not isinstance(value, torch.Tensor) or value.ndim == 0:
        return value
    return value[(None,) * (4 - value.ndim)].permute(_TO_FIRST)
