"""Records a model's ATen calls as a graph.

`torch.export` needs about four seconds for this, which is longer than many whole audits.
Watching two real forward passes takes milliseconds, and comparing them shows which arguments
follow the batch size.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from pixelaudit.core.errors import one_line
from pixelaudit.graph.program import Graph, Node, UnsupportedError, in_order, substitute

Forward = Callable[[torch.Tensor], torch.Tensor]
CAPTURE_BATCH = 2


def capture(forward: Forward, image: torch.Tensor) -> Graph:
    """Capture `forward` on one float image (C, H, W), for batches of any size."""
    main = _Recorder(forward, image, CAPTURE_BATCH)
    try:
        return _merge(main, _Recorder(forward, image, 1))
    except UnsupportedError:
        # A batch of one is cheapest, but a bare `squeeze()` treats it differently.
        return _merge(main, _Recorder(forward, image, 3))


def pick(items: Any, index: int) -> Any:
    return items[index]


def _times(count: int, factor: int) -> int:
    return count * factor


class _Recorder(TorchDispatchMode):
    """The calls of one forward pass, with in-place calls replaced by pure ones."""

    def __init__(self, forward: Forward, image: torch.Tensor, batch: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.batch = batch
        self._nodes: dict[int, Node] = {}
        # Holding every tensor also keeps ids and addresses from being reused.
        self._sharing: dict[int, list[torch.Tensor]] = defaultdict(list)
        self._overwritten: set[int] = set()
        self._parts: dict[int, tuple[torch.Tensor, Node]] = {}  # slices, with what they are of
        self._from_image: set[Node] = set()
        # Inference mode shows whole operations, such as `linear`, and not their pieces.
        with torch.inference_mode():
            images = image.expand(batch, -1, -1, -1).clone(memory_format=torch.contiguous_format)
            self.image = self._bind(images, Node(None))
            self._from_image.add(self.image)
            try:
                with self:
                    result = forward(images)
            except UnsupportedError:
                raise
            except Exception as error:
                raise UnsupportedError(f"recording it failed ({one_line(error)})") from error
        if not isinstance(result, torch.Tensor) or result.ndim == 0:
            raise UnsupportedError("its output is not a tensor with a row for each image")
        self.output = self._argument(result)
        if self.output not in self._from_image:
            raise UnsupportedError("its output is not computed from the image by PyTorch alone")

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the default imports the compiler, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        schema, kwargs = func._schema, kwargs or {}
        given = dict(zip((formal.name for formal in schema.arguments), args, strict=False)) | kwargs
        node = Node(func)
        for formal in schema.arguments:
            node.args[formal.name] = self._argument(given.get(formal.name, formal.default_value))
        result = func(*args, **kwargs)

        if node.name == "to" and result is args[0]:
            return result  # Keras converts everything to what it already is
        from_image = not self._from_image.isdisjoint(node.inputs)
        if torch.Tag.dynamic_output_shape in func.tags and self._sized_by_image(node, given):
            raise UnsupportedError(f"the size of a tensor depends on the image ({node.name})")
        if schema.is_mutable:
            node.op = _pure_twin(func, args)
            self._overwrite(args[0], node)
        if isinstance(result, torch.Tensor):
            made = [self._bind(result, node)]
            if node.name in ("slice", "select", "alias") and not schema.is_mutable:
                self._parts[id(result)] = args[0], node
        elif isinstance(result, tuple | list):
            made = [
                self._bind(item, Node(pick, {"items": node, "index": index}))
                for index, item in enumerate(result)
                if isinstance(item, torch.Tensor)
            ]
        elif from_image and result is not None:
            raise UnsupportedError("its control flow depends on the image")
        else:
            made = []
        if from_image:
            self._from_image.update(made)
        return result

    def _sized_by_image(self, node: Node, given: dict[str, Any]) -> bool:
        """For a call whose result can have any size. Indexing has one only with a mask."""
        if node.name == "one_hot" and node.args["num_classes"] > 0:
            return False
        if node.name == "index":
            masks = [
                item for item in given["indices"] if item is not None and item.dtype == torch.bool
            ]
            return not self._from_image.isdisjoint(self._argument(masks))
        return not self._from_image.isdisjoint(node.inputs)

    def _bind(self, tensor: torch.Tensor, node: Node) -> Node:
        node.shape = tuple(tensor.shape)
        self._nodes[id(tensor)] = node
        self._overwritten.discard(id(tensor))
        self._sharing[tensor.untyped_storage().data_ptr()].append(tensor)
        return node

    def _overwrite(self, tensor: torch.Tensor, values: Node) -> None:
        """A write into a slice is a new value for what it is a slice of. Other views go stale."""
        stale = set(self._overwritten)
        self._overwritten.update(map(id, self._sharing[tensor.untyped_storage().data_ptr()]))
        values.shape = tuple(tensor.shape)
        while id(tensor) in self._parts:
            tensor, cut = self._parts[id(tensor)]
            if id(tensor) not in self._nodes or id(tensor) in stale:
                raise UnsupportedError("it writes into a tensor that outlives the call")
            values = self._bind(tensor, _with_part(self._nodes[id(tensor)], cut, values))
            self._from_image.add(values)

    def _argument(self, value: Any) -> Any:
        if isinstance(value, tuple | list):
            return [self._argument(item) for item in value]
        if not isinstance(value, torch.Tensor):
            return value
        if id(value) in self._overwritten:
            raise UnsupportedError("it writes into one view of a tensor and reads another")
        return self._nodes.get(id(value), value)


def _with_part(whole: Node, cut: Node, part: Node) -> Node:
    """`whole`, with `part` in the place that the slice or select `cut` takes from it."""
    aten, place = torch.ops.aten, {key: value for key, value in cut.args.items() if key != "self"}
    if cut.name == "select":
        dim = place["dim"] % len(whole.shape)
        shape = (*part.shape[:dim], 1, *part.shape[dim:])
        part = Node(aten.unsqueeze.default, {"self": part, "dim": dim}, shape)
        index = place["index"] % whole.shape[dim]
        place = {"dim": dim, "start": index, "end": index + 1}
    if part.shape == whole.shape:
        return part
    return Node(aten.slice_scatter.default, {"self": whole, "src": part, **place})


def _pure_twin(func: Any, args: Sequence[Any]) -> Any:
    name = func.overloadpacket.__name__
    packet = getattr(torch.ops.aten, name[:-1], None) if name.endswith("_") else None
    twin = getattr(packet, func._overloadname, None)
    if twin is None:
        raise UnsupportedError(f"it calls {name}, which changes a tensor in place")
    operands = [
        item for item in args[1:] if isinstance(item, torch.Tensor) and item.is_floating_point()
    ]
    if name != "copy_" and any(
        torch.result_type(args[0], item) != args[0].dtype for item in operands
    ):
        raise UnsupportedError(f"it calls {name} on tensors of different precision")
    return twin


def _merge(main: _Recorder, other: _Recorder) -> Graph:
    """Make one graph of two passes, and compute now whatever is the same for every input."""
    count = Node(None)
    mismatch = UnsupportedError("it computes differently at different batch sizes")
    merged: dict[Node, Any] = {main.image: main.image}

    def merge(mine: Any, theirs: Any) -> Any:
        if isinstance(mine, Node):
            return merged[mine]
        if isinstance(mine, list) and isinstance(theirs, list) and len(mine) == len(theirs):
            return [merge(*pair) for pair in zip(mine, theirs, strict=True)]
        if isinstance(mine, torch.ScriptObject):
            raise UnsupportedError("its weights are packed, as in a quantised model")
        if isinstance(mine, torch.Tensor):
            if mine is theirs or (isinstance(theirs, torch.Tensor) and torch.equal(mine, theirs)):
                return mine.detach()
        elif mine == theirs:
            return mine
        elif type(mine) is int and mine * other.batch == theirs * main.batch:
            return Node(_times, {"count": count, "factor": mine // main.batch})
        raise mismatch

    mine, theirs = in_order([main.output]), in_order([other.output])
    if [node.op for node in mine] != [node.op for node in theirs]:
        raise mismatch
    for node, twin in zip(mine, theirs, strict=True):
        if node.op is None:
            continue
        args = {name: merge(value, twin.args[name]) for name, value in node.args.items()}
        if _is_random(node):
            raise UnsupportedError(f"it draws random numbers ({node.name})")
        call = Node(node.op, args, node.shape)
        merged[node] = call if call.inputs else node.op(**substitute(args, merged.__getitem__))
    return Graph(main.image, count, merged[main.output])


def _is_random(node: Node) -> bool:
    if torch.Tag.nondeterministic_seeded not in getattr(node.op, "tags", ()):
        return False
    return bool(node.args.get("train", node.args.get("training", node.args.get("dropout_p", True))))
