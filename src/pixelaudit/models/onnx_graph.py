"""What an ONNX file says beyond the shapes of its input and outputs."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
from onnx import TensorProto
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

from pixelaudit.models.request import Layout

_KEEP_AXES = {"Add", "Sub", "Mul", "Div", "Cast", "Clip", "Identity", "Pad", "Resize"}


def read_graph(path: Path) -> onnx.ModelProto:
    return onnx.load(path, "protobuf", load_external_data=False)


def external_files(model: onnx.ModelProto, path: Path) -> list[Path]:
    names = {ExternalDataInfo(tensor).location for tensor in _external(model.graph)}
    return [path.parent / name for name in sorted(names)]


def whole_model(path: Path) -> onnx.ModelProto:
    """With the weights that it keeps in other files. `onnx.load` refuses a hub cache's links."""
    model = read_graph(path)
    for tensor in _external(model.graph):
        place = ExternalDataInfo(tensor)
        with (path.parent / place.location).open("rb") as file:
            file.seek(place.offset or 0)
            tensor.raw_data = file.read(place.length)
        tensor.data_location = TensorProto.DEFAULT
        del tensor.external_data[:]
    return model


def _external(graph: onnx.GraphProto) -> Iterator[TensorProto]:
    attributes = [attribute for node in graph.node for attribute in node.attribute]
    yield from filter(uses_external_data, (*graph.initializer, *(a.t for a in attributes)))
    for attribute in attributes:
        if attribute.HasField("g"):
            yield from _external(attribute.g)


def zipped_classes(model: onnx.ModelProto) -> dict[str, list[Any]]:
    """For each output of a ZipMap, as scikit-learn's converter writes: its keys, in order."""
    return {
        node.output[0]: [*keys.ints, *(name.decode() for name in keys.strings)]
        for node in model.graph.node
        if node.op_type == "ZipMap"
        for keys in node.attribute
    }


def layout_of(model: onnx.ModelProto, input_name: str) -> Layout | None:
    """As its first convolution shows, since ONNX convolves only channels-first images."""
    layouts: dict[str, Layout] = {input_name: "nchw"}
    for node in model.graph.node:
        if (layout := next(filter(None, map(layouts.get, node.input)), None)) is None:
            continue
        if node.op_type == "Conv":
            return layout
        if node.op_type in _KEEP_AXES:
            layouts[node.output[0]] = layout
        elif node.op_type == "Transpose" and [list(a.ints) for a in node.attribute] == [
            [0, 3, 1, 2]
        ]:
            layouts[node.output[0]] = "nhwc"
    return None
