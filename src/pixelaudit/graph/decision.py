"""The scores from which a model that gives only its answer takes that answer."""

from dataclasses import replace

import torch
from torch import Tensor

from pixelaudit.graph.program import Graph, Node, Program, UnsupportedError
from pixelaudit.graph.simplify import settle_constants

_KEEPS_ANSWER = {
    *("to", "_to_copy", "type_as", "alias", "clone", "contiguous", "detach", "one_hot"),
    *("view", "reshape", "flatten", "squeeze", "unsqueeze"),
}


class BeforeDecision(torch.nn.Module):
    """A captured graph without its final argmax or threshold. `like` has its dtype and device."""

    def __init__(self, graph: Graph, like: Tensor) -> None:
        super().__init__()
        self.register_buffer("like", like)
        self._graph = replace(graph, output=_scores(graph.output))
        self._program = Program([self._graph.output])
        for node in self._program.nodes:
            settle_constants(node)

    def forward(self, pixels: Tensor) -> Tensor:
        inputs = {self._graph.image: pixels, self._graph.count: len(pixels)}
        scores: Tensor = self._program.run(inputs)[0]
        return scores


def _scores(last: Node) -> Node:
    while last.name in _KEEPS_ANSWER:
        last = last.first
    if last.args.get("index") == 1 and "items" in last.args:  # the indices beside the values
        last = last.first
        takes_highest = last.name == "max" or (last.args.get("k") == 1 and last.args["largest"])
    else:
        takes_highest = last.name == "argmax"
    if takes_highest and last.args.get("dim") in (1, -1):
        scores: Node = last.first
        return scores
    if last.name in ("gt", "ge") and isinstance(cut := last.args["other"], int | float):
        return Node(torch.ops.aten.sub.Scalar, {"self": last.first, "other": cut}, last.shape)
    raise UnsupportedError("it gives only its answer, and does not end in a plain argmax")
