"""Which ATen calls keep the positions of a feature map apart."""

from typing import Any

import numpy as np
import torch

from pixelaudit.core.arrays import Ints
from pixelaudit.graph.cone.tables import Axes
from pixelaudit.graph.layers import Conv, affine, cast
from pixelaudit.graph.program import Node

# Pointwise calls that PyTorch does not tag as such in every version.
_POINTWISE = {
    *("celu", "elu", "gelu", "hardshrink", "hardsigmoid", "hardswish", "hardtanh", "leaky_relu"),
    *("log_sigmoid", "mish", "relu6", "rrelu", "selu", "silu", "softplus", "softshrink"),
    *("copy", "zeros_like", "ones_like", "full_like"),
    *("threshold", "multiply", "divide", "subtract", "negative", "clip", "square", "rsub", "where"),
}
# Calls that work along the dimensions that they name, and treat all others alike.
_ALONG_DIMS = {
    *("cat", "concat", "concatenate", "slice", "narrow", "flip", "roll", "index_select", "select"),
    *("max", "min", "slice_scatter"),
    *("chunk", "split", "split_with_sizes", "glu", "softmax", "log_softmax"),
    *("mean", "sum", "amax", "amin", "var", "std", "linalg_vector_norm"),
}
_REARRANGING = {"slice", "narrow", "pad", "constant_pad_nd", "upsample_nearest2d", "flip"}


def axes_after(node: Node, axes: Axes, rank: int) -> Axes | None:
    """Where rows and columns lie in the result, if each position is computed from itself alone.

    `axes` says where they lie in the inputs, which have `rank` dimensions. The constants of a
    pointwise call must be uniform.
    """
    name, args = node.name, node.args
    if isinstance(node.op, Conv):
        return axes if node.op.is_pointwise and axes == (2, 3) else None
    if is_pointwise(node):
        return axes if len(node.shape) == rank else None
    if name in _ALONG_DIMS:
        return _along_dims(node, axes, rank)
    if node.inputs != [node.first]:
        return None
    if name in ("to", "_to_copy", "type_as"):
        return axes
    if name == "repeat":
        return (
            axes
            if len(node.shape) == rank and all(args["repeats"][dim] == 1 for dim in (0, *axes))
            else None
        )
    if name in ("prelu", "channel_shuffle"):
        return axes if 1 not in axes else None
    if name in ("linear", "layer_norm", "rms_norm"):
        return axes if max(axes) < rank - len(args.get("normalized_shape", [0])) else None
    if name == "constant_pad_nd":
        padded = {rank - 1 - side // 2 for side, amount in enumerate(args["pad"]) if amount}
        return None if padded & {0, *axes} else axes
    if name == "index":
        indices = args["indices"]
        picks_channels = len(indices) == 2 and indices[0] is None and indices[1].ndim == 1
        return axes if picks_channels and 1 not in axes else None
    order = _new_order(node, rank)
    return (order.index(axes[0]), order.index(axes[1])) if order and order[0] == 0 else None


def is_pointwise(node: Node) -> bool:
    tagged = torch.Tag.pointwise in getattr(node.op, "tags", ())
    return tagged or node.op in (affine, cast) or node.name in _POINTWISE


def suits_packed_cells(node: Node) -> bool:
    """Whether it is an activation or a 1x1 convolution, which take cells in any number."""
    if isinstance(node.op, Conv):
        return node.op.is_pointwise and node.op.is_matrix_product
    has_constants = any(isinstance(value, torch.Tensor) for value in node.args.values())
    return (
        is_pointwise(node) and len(node.inputs) == 1 and len(node.shape) == 4 and not has_constants
    )


def is_uniform(constant: torch.Tensor, axes: Axes, rank: int) -> bool:
    """Whether it broadcasts the same over the batch, rows and columns of maps of this rank."""
    shape = (1,) * (rank - constant.ndim) + tuple(constant.shape)
    return all(shape[dim] == 1 for dim in (0, *axes))


def _along_dims(node: Node, axes: Axes, rank: int) -> Axes | None:
    named = node.args.get("dim", node.args.get("dims"))
    if named is None or named == []:
        return None
    dims = {dim % rank for dim in (named if isinstance(named, list) else [named])}
    parts = node.args.get("tensors", [node.first, node.args.get("src")])
    joins_constants = any(isinstance(item, torch.Tensor) for item in parts)
    if dims & {0, *axes} or joins_constants:
        return None
    dropped = dims if node.name == "select" or node.args.get("keepdim") is False else set()
    rows, columns = (axis - sum(dim < axis for dim in dropped) for axis in axes)
    return rows, columns


def _new_order(node: Node, rank: int) -> list[int | None] | None:
    """For a call that only moves dimensions: the old dimension at each new place."""
    args = node.args
    order: list[Any] = list(range(rank))
    if node.name == "permute":
        return [dim % rank for dim in args["dims"]]
    if node.name == "transpose":
        order[args["dim0"]], order[args["dim1"]] = order[args["dim1"]], order[args["dim0"]]
        return order
    if node.name == "unsqueeze":
        order.insert(args["dim"] % (rank + 1), None)
        return order
    return None


def regroups_channels(node: Node, axes: Axes) -> bool:
    """Whether a call is a reshape that leaves the batch, and rows and columns last, alone."""
    if node.name != "reshape" or len(node.shape) < 3:
        return False
    before, after = node.first.shape, node.shape
    rows_last = axes == (len(before) - 2, len(before) - 1)
    return rows_last and (before[0], *before[-2:]) == (after[0], *after[-2:])


def rearrangement(node: Node) -> list[Ints] | None:
    """For a call that only moves the cells of (N, C, H, W) maps: each output row's and column's
    source, with -1 for constant padding. Found by running the call on coordinates."""
    if node.name not in _REARRANGING or node.inputs != [node.first] or node.op is None:
        return None
    before = node.first.shape
    named = node.args.get("dims", [node.args.get("dim", 2)])
    if 0 in (*before, *node.shape):
        return None
    if len(before) != 4 or node.shape[:2] != before[:2] or any(dim % 4 < 2 for dim in named):
        return None
    settings = {name: 0 if name == "value" else value for name, value in node.args.items()}
    sources = []
    for axis, coordinates in enumerate(np.indices(before[2:], dtype=np.float32)):
        settings[next(iter(settings))] = torch.from_numpy(coordinates + 1)[None, None]
        sources.append(node.op(**settings)[0, 0].amax(dim=1 - axis).long().numpy() - 1)
    return sources
