"""A model as a list of calls, and the loop that runs one."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


class UnsupportedError(Exception):
    """The model cannot be run as a graph; the message says why."""


@dataclass(eq=False)
class Node:
    """One call. Arguments are constants, other nodes, or lists of both. Inputs have no `op`."""

    op: Callable[..., Any] | None
    args: dict[str, Any] = field(default_factory=dict)
    shape: tuple[int, ...] = ()  # of the result, at the batch size of the capture

    @property
    def name(self) -> str:
        """`relu` for aten.relu.default, and the like; our own operations have none."""
        return str(getattr(getattr(self.op, "overloadpacket", None), "__name__", ""))

    @property
    def first(self) -> Any:
        return next(iter(self.args.values()))

    @property
    def inputs(self) -> list["Node"]:
        return [leaf for leaf in leaves(self.args) if isinstance(leaf, Node)]

    def rewired(self, replace: Callable[["Node"], Any]) -> "Node":
        """The same call on other inputs."""
        return Node(self.op, substitute(self.args, replace), self.shape)


def leaves(args: Mapping[str, Any]) -> Iterator[Any]:
    for value in args.values():
        yield from value if isinstance(value, list) else [value]


def substitute(args: Mapping[str, Any], replace: Callable[[Node], Any]) -> dict[str, Any]:
    def swap(value: Any) -> Any:
        if isinstance(value, list):
            return [swap(item) for item in value]
        return replace(value) if isinstance(value, Node) else value

    return {name: swap(value) for name, value in args.items()}


def in_order(outputs: Sequence[Node]) -> list[Node]:
    """Every node that the outputs need, each after its inputs."""
    done: dict[Node, None] = {}
    stack = list(reversed(outputs))
    while stack:
        waiting = [source for source in stack[-1].inputs if source not in done]
        if waiting:
            stack.extend(reversed(waiting))
        else:
            done[stack.pop()] = None
    return list(done)


def users_of(nodes: Sequence[Node]) -> dict[Node, list[Node]]:
    users = defaultdict(list)
    for node in nodes:
        for source in node.inputs:
            users[source].append(node)
    return users


@dataclass(frozen=True)
class Graph:
    """A model from float pixels (N, C, H, W) on the 0..255 scale to its outputs."""

    image: Node
    count: Node  # stands for the batch size
    output: Node


class Program:
    """Runs the calls that `outputs` need, and frees each result after its last use."""

    def __init__(self, outputs: Sequence[Node]) -> None:
        self.outputs = list(outputs)
        self.nodes = in_order(outputs)
        self._spent: dict[Node, list[Node]] = defaultdict(list)
        for source, users in users_of(self.nodes).items():
            if source not in self.outputs:
                self._spent[users[-1]].append(source)

    def run(
        self,
        inputs: Mapping[Node, Any],
        watched: Collection[Node] = (),
        watch: Callable[[Node, Any], None] = lambda node, value: None,
    ) -> list[Any]:
        """`watch` sees each watched result before any later call can overwrite it."""
        values = dict(inputs)
        for node in self.nodes:
            if node.op is not None:
                values[node] = node.op(**substitute(node.args, values.__getitem__))
            if node in watched:
                watch(node, values[node])
            for source in self._spent[node]:
                del values[source]
        return [values[node] for node in self.outputs]
