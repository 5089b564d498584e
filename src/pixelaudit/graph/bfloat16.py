"""A copy of a graph whose heavy calls run in bfloat16."""

from dataclasses import replace
from typing import Any

import torch

from pixelaudit.graph.layers import Conv, cast, global_mean
from pixelaudit.graph.program import Graph, Node, in_order

_LARGE_WEIGHT = 4_000_000


def has_bfloat16(device: torch.device) -> bool:
    """Whether the hardware multiplies in it. Emulation is slower than float32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return device.type == "cpu" and bool(torch.cpu._is_avx512_bf16_supported())


def in_bfloat16(graph: Graph) -> Graph:
    """Preprocessing and the head stay in float32: eight bits would blur pixels and logits."""
    new: dict[Node, Node] = {}
    low: set[Node] = set()
    for old in in_order([graph.output]):
        if old.op is None:
            new[old] = old
            continue
        in_head = old.op is global_mean or 0 < len(old.shape) <= 2
        is_low = _is_heavy(old, graph) or (not in_head and not low.isdisjoint(old.inputs))
        dtype = torch.bfloat16 if is_low else torch.float32
        sources = {
            source: Node(cast, {"input": new[source], "dtype": dtype}, source.shape)
            if source.shape and (source in low) != is_low
            else new[source]
            for source in old.inputs
        }
        node = new[old] = old.rewired(sources.__getitem__)
        if is_low or (not old.shape and not low.isdisjoint(old.inputs)):
            low.add(old)
            node.args = {name: _lowered(value) for name, value in node.args.items()}
            if isinstance(conv := node.op, Conv):
                node.op = replace(conv, weight=_lowered(conv.weight), bias=_lowered(conv.bias))
    return Graph(graph.image, graph.count, new[graph.output])


def _is_heavy(node: Node, graph: Graph) -> bool:
    if isinstance(node.op, Conv):
        return node.shape[2:] != (1, 1)
    if node.name != "linear" or node is graph.output or node.inputs != [node.first]:
        return False
    return len(node.shape) > 2 or bool(node.args["weight"].numel() >= _LARGE_WEIGHT)


def _lowered(value: Any) -> Any:
    if isinstance(value, list):
        return [_lowered(item) for item in value]
    return cast(value, torch.bfloat16) if isinstance(value, torch.Tensor) else value
