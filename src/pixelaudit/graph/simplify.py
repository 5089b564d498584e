"""Rewrites a captured graph into few kinds of call, with batch norm folded away."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from pixelaudit.graph.capture import pick
from pixelaudit.graph.layers import (
    Conv,
    Footprint,
    Footprints,
    Pool,
    affine,
    channels_last,
    global_mean,
)
from pixelaudit.graph.layout import channels_first
from pixelaudit.graph.program import Graph, Node, in_order, users_of

aten = torch.ops.aten

_COPIES = {"alias", "clone", "contiguous", "detach", "lift_fresh"}
_ARITHMETIC = {"add", "sub", "subtract", "mul", "multiply"}
_DROPOUTS = {"dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout"}


def simplify(graph: Graph) -> Graph:
    """An equivalent graph. Weights that it shares with the model are only read."""
    graph = channels_first(graph)
    nodes = in_order([graph.output])
    users = users_of(nodes)
    new: dict[Node, Node] = {}
    shared: set[Node] = set()
    for old in nodes:
        if old.op is None:
            new[old] = old
            continue
        node = old.rewired(new.__getitem__)
        if node.op is pick and node.first.name == "max_pool2d_with_indices":
            node = _without_indices(node)
        elif node.name == "batch_norm":
            node = _batch_norm(node, foldable=node.first not in shared)
        elif node.name in _ARITHMETIC and node.inputs == [node.first] and node.first not in shared:
            node = _into_conv(node)
        else:
            node = _REWRITES.get(node.name, _unchanged)(node)
        new[old] = node
        if len(users[old]) > 1:
            shared.add(node)
    output = new[graph.output]
    for node in in_order([output]):
        settle_constants(node)
    return Graph(graph.image, graph.count, output)


def settle_constants(node: Node) -> None:
    def settle(value: Any) -> Any:
        if isinstance(value, list):
            return [settle(item) for item in value]
        if not isinstance(value, torch.Tensor):
            return value
        # Autograd refuses tensors that were made during the capture.
        return value.clone() if value.is_inference() else value

    node.args = {name: settle(value) for name, value in node.args.items()}
    if isinstance(node.op, Conv):
        weight = channels_last(settle(node.op.weight))
        node.op = replace(node.op, weight=weight, bias=settle(node.op.bias))


def _unchanged(node: Node) -> Node:
    return node


def _source(node: Node) -> Node:
    source: Node = node.first
    return source


def _takes_one_map(node: Node) -> bool:
    return node.inputs == [node.first] and len(node.first.shape) == 4


def _pair(value: Any) -> list[int]:
    values = value if isinstance(value, list) else [value]
    return values * 2 if len(values) == 1 else values


def _footprints(kernel: Any, stride: Any, padding: Any, dilation: Any) -> Footprints:
    return tuple(map(Footprint, *map(_pair, (kernel, stride, padding, dilation))))


def _conv(node: Node) -> Node:
    args = node.args
    if not _takes_one_map(node) or args.get("transposed"):
        return node
    source, weight, padding = node.first, args["weight"], args["padding"]
    kernel = list(weight.shape[2:])
    if padding == "same":
        missing = [d * (k - 1) for k, d in zip(kernel, _pair(args["dilation"]), strict=True)]
        padding = [total // 2 for total in missing]
        source = _constant_pad(source, [0, missing[1] % 2, 0, missing[0] % 2], 0.0)
    footprints = _footprints(
        kernel, args["stride"], 0 if padding == "valid" else padding, args["dilation"]
    )
    bias = weight.new_zeros(len(weight)) if args["bias"] is None else args["bias"]
    return Node(Conv(weight, bias, footprints, args["groups"]), {"input": source}, node.shape)


def _batch_norm(node: Node, foldable: bool) -> Node:
    args, source = node.args, node.first
    if args["training"] or node.inputs != [source]:
        return node
    scale = (args["running_var"].double() + args["eps"]).rsqrt()
    if args["weight"] is not None:
        scale = scale * args["weight"]
    shift = -scale * args["running_mean"]
    if args["bias"] is not None:
        shift = shift + args["bias"]
    scale, shift = scale.to(args["running_var"].dtype), shift.to(args["running_var"].dtype)
    if foldable and isinstance(conv := source.op, Conv):
        weight = conv.weight * scale.view(-1, 1, 1, 1)
        folded = replace(conv, weight=weight, bias=conv.bias * scale + shift)
        return Node(folded, source.args, node.shape)
    shape = (-1, *[1] * (len(node.shape) - 2))
    constants = {"scale": scale.view(shape), "shift": shift.view(shape)}
    return Node(affine, {"input": source, **constants}, node.shape)


def _into_conv(node: Node) -> Node:
    """A bias or a batch norm that is spelt out as arithmetic with a number for each channel."""
    conv, other = node.first.op, node.args.get("other")
    if not isinstance(conv, Conv) or not isinstance(other, torch.Tensor):
        return node
    is_per_channel = tuple(other.shape[-3:]) == (len(conv.bias), 1, 1) and other.numel() == len(
        conv.bias
    )
    if not is_per_channel or node.shape != node.first.shape or other.dtype != conv.bias.dtype:
        return node
    values = other.flatten() * node.args.get("alpha", 1)
    if node.name.startswith("mul"):
        conv = replace(conv, weight=conv.weight * values.view(-1, 1, 1, 1), bias=conv.bias * values)
    else:
        conv = replace(conv, bias=conv.bias + (values if node.name == "add" else -values))
    return Node(conv, node.first.args, node.shape)


def _pool(node: Node) -> Node:
    if not _takes_one_map(node):
        return node
    if node.shape[2:] == (1, 1) and node.name == "avg_pool2d" and _averages_everything(node):
        return Node(global_mean, {"input": node.first}, node.shape)
    op: Any = node.op
    settings = {name: value for name, value in node.args.items() if name != "self"}
    kernel = settings["kernel_size"]
    footprints = _footprints(
        kernel, settings["stride"] or kernel, settings["padding"], settings.get("dilation", 1)
    )
    pool = Pool(node.name == "max_pool2d", footprints, lambda maps: op(maps, **settings))
    return Node(pool, {"input": node.first}, node.shape)


def _without_indices(picked: Node) -> Node:
    if picked.args["index"] != 0:
        return picked
    return _pool(Node(aten.max_pool2d.default, picked.first.args, picked.shape))


def _averages_everything(node: Node) -> bool:
    args = node.args
    covers = tuple(_pair(args["kernel_size"])) == node.first.shape[2:]
    return covers and _pair(args["padding"]) == [0, 0] and args["divisor_override"] is None


def _adaptive_average(node: Node) -> Node:
    if not _takes_one_map(node):
        return node
    before, after = node.first.shape[2:], node.shape[2:]
    if before == after:
        return _source(node)
    if any(old % new for old, new in zip(before, after, strict=True)):
        return node
    kernel = [old // new for old, new in zip(before, after, strict=True)]
    settings = {"kernel_size": kernel, "stride": kernel, "padding": 0, "divisor_override": None}
    return _pool(Node(aten.avg_pool2d.default, {"self": node.first, **settings}, node.shape))


def _mean(node: Node) -> Node:
    dims = sorted(dim % 4 for dim in node.args.get("dim") or [])
    if not _takes_one_map(node) or dims != [2, 3] or node.args["dtype"] is not None:
        return node
    mean = Node(global_mean, {"input": node.first}, (*node.first.shape[:2], 1, 1))
    if node.args["keepdim"]:
        return mean
    return Node(aten.flatten.using_ints, {"self": mean, "start_dim": 1}, node.shape)


def _constant_pad(source: Node, pad: list[int], value: float) -> Node:
    if not any(pad):
        return source
    added = [*(before + after for before, after in zip(pad[::2], pad[1::2], strict=True))]
    added += [0] * (len(source.shape) - len(added))
    shape = tuple(old + extra for old, extra in zip(source.shape, added[::-1], strict=True))
    return Node(aten.constant_pad_nd.default, {"self": source, "pad": pad, "value": value}, shape)


def _pad(node: Node) -> Node:
    """Pad rows and columns in one call and channels in another: the cone treats them apart."""
    if node.args.get("mode", "constant") != "constant" or not _takes_one_map(node):
        return node
    pad, value = node.args["pad"], node.args["value"] or 0.0
    return _constant_pad(_constant_pad(node.first, pad[:4], value), [0] * 4 + pad[4:], value)


def _view(node: Node) -> Node:
    """Our tensors lie differently in memory, so a view may need a copy."""
    if "size" not in node.args:
        return node
    return Node(aten.reshape.default, {"self": node.first, "shape": node.args["size"]}, node.shape)


def _slice(node: Node) -> Node:
    whole = node.inputs == [node.first] and node.shape == node.first.shape
    # Along the batch, only an open end takes everything at any batch size.
    any_batch = node.args["dim"] != 0 or (whole and (node.args["end"] or 2**62) >= 2**62)
    return _source(node) if whole and any_batch else node


def _stack(node: Node) -> Node:
    parts, dim = node.args["tensors"], node.args["dim"] % len(node.shape)
    if node.inputs != parts or dim == 0:
        return node
    shape = (*node.shape[:dim], 1, *node.shape[dim + 1 :])
    layers = [Node(aten.unsqueeze.default, {"self": part, "dim": dim}, shape) for part in parts]
    return Node(aten.cat.default, {"tensors": layers, "dim": dim}, node.shape)


def _expand(node: Node) -> Node:
    """Grey to colour, as a repeat: that names no sizes, so it suits a window too."""
    before, after = node.first.shape, node.shape
    is_map = isinstance(node.first, Node) and len(before) == len(after) == 4
    if not is_map or (before[0], *before[2:]) != (after[0], *after[2:]):
        return node
    repeats = [1, after[1] // before[1], 1, 1]
    return Node(aten.repeat.default, {"self": node.first, "repeats": repeats}, after)


def _squeeze(node: Node) -> Node:
    """A bare `squeeze()` would take away a batch of one too."""
    if "dim" in node.args:
        return node
    dims = [dim for dim, size in enumerate(node.first.shape) if size == 1]
    return Node(aten.squeeze.dims, {"self": node.first, "dim": dims}, node.shape)


_REWRITES: dict[str, Callable[[Node], Node]] = {
    **dict.fromkeys(_COPIES | _DROPOUTS, _source),
    **dict.fromkeys(["conv2d", "convolution", "_convolution"], _conv),
    **dict.fromkeys(["max_pool2d", "avg_pool2d"], _pool),
    **dict.fromkeys(["pad", "constant_pad_nd"], _pad),
    **dict.fromkeys(["view", "_unsafe_view"], _view),
    "adaptive_avg_pool2d": _adaptive_average,
    "expand": _expand,
    "mean": _mean,
    "squeeze": _squeeze,
    "stack": _stack,
    "slice": _slice,
}
