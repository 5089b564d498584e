"""A simplified graph as a function that autograd can follow, with no gradients for weights."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from pixelaudit.graph.dense import DenseRewriter, reuse_memory
from pixelaudit.graph.program import Graph, Node, Program, UnsupportedError
from pixelaudit.graph.straight_through import is_threshold, rounds, straight_through

# Attention takes these short cuts when no gradient is wanted, as in a capture.
_INFERENCE_ONLY = {"_native_multi_head_attention", "_transformer_encoder_layer_fwd"}
_KEEPS_ORDER = {"squeeze", "flatten", "reshape", "unsqueeze", "log", "exp"}
_SQUASHES = {"softmax", "_softmax", "log_softmax", "_log_softmax"}
# Under autograd, Winograd also copies its maps between layouts, so it must save more.
_MUST_COST = 0.55


def differentiable(
    graph: Graph, batch: int, with_thresholds: bool = False
) -> Callable[[Tensor], Tensor]:
    """`batch` is the size to choose kernels for. Gradients pass straight through rounding."""
    program = Program([DenseRewriter(batch, _MUST_COST).rewrite_all(graph)])
    has_steps = any(rounds(n) or (with_thresholds and is_threshold(n)) for n in program.nodes)
    for node in program.nodes:
        if node.name in _INFERENCE_ONLY:
            raise UnsupportedError(f"it calls {node.name}, which has no gradient")
        if node.name == "copy":
            node.op = _copy
        elif node.name and has_steps:
            node.op = partial(straight_through, node.op, with_thresholds)
    reuse_memory(program.nodes, for_autograd=True)
    return lambda images: program.run({graph.image: images, graph.count: len(images)})[0]


def _copy(self: Tensor, src: Tensor, non_blocking: bool) -> Tensor:
    """PyTorch has a gradient only for the form that works in place."""
    return torch.empty_like(self).copy_(src)


def before_squashing(graph: Graph) -> Graph | None:
    """The graph without its final softmax or sigmoid, which saturate. None if it has none."""
    last = graph.output
    while last.name in _KEEPS_ORDER or _is_complement_pair(last):
        last = last.inputs[-1]
    is_softmax = last.name in _SQUASHES and last.args["dim"] % len(last.shape) == 1
    if is_softmax or last.name == "sigmoid":
        return replace(graph, output=last.first)
    return None


def _is_complement_pair(node: Node) -> bool:
    """Whether it is `cat([1 - p, p])`, or the same by `stack`."""
    if node.name != "cat" or len(node.inputs) != 2:
        return False
    rest, own = (part.first if part.name == "unsqueeze" else part for part in node.inputs)
    return rest.name == "rsub" and rest.first is own and rest.args["other"] == 1
