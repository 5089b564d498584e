"""What a Keras 2 file says of its own layers, read without building them."""

import json
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_LAYER_MODULES = re.compile(
    r"(tf_)?keras(\.src)?(\.(layers|models|engine|initializers|regularizers|constraints"
    r"|mixed_precision|activations)(\.\w+)*)?"
)
# Arithmetic on a model's tensors is saved as layers that name any function or op of TensorFlow's.
_PLAIN_FUNCTIONS = re.compile(
    r"(compat\.v1\.)?((math|nn|linalg|__operators__)\.\w+|image\.resize|cast|clip_by_value|concat"
    r"|convert_to_tensor|expand_dims|identity|pad|reshape|reverse|roll|shape|split|squeeze|stack"
    r"|tile|transpose|unstack|where)"
)
_PLAIN_OPS = re.compile(
    r"Add|AddV2|BiasAdd|Cast|ConcatV2|ExpandDims|Maximum|Mean|Minimum|Mul|Pad|RealDiv|Relu6?"
    r"|Reshape|Sigmoid|Softmax|Sqrt|Squeeze|StridedSlice|Sub|Sum|Tanh|Transpose"
)


def keras2_config(path: Path) -> Any:
    """None unless the file is a whole model from Keras 2 or earlier."""
    import h5py

    if h5py.is_hdf5(path):
        with h5py.File(path) as file:
            version, config = file.attrs.get("keras_version", ""), file.attrs.get("model_config")
    else:
        with zipfile.ZipFile(path) as archive:
            version = json.loads(archive.read("metadata.json"))["keras_version"]
            config = archive.read("config.json")
    version = version.decode() if isinstance(version, bytes) else version
    return json.loads(config) if config and version.startswith(("1.", "2.")) else None


def changed_in_keras3(config: Any) -> bool:
    """Keras 3 loads a hard sigmoid without complaint, and gives it another slope."""
    return '"hard_sigmoid"' in json.dumps(config)


def code_in(config: Any) -> str | None:
    """The first thing in it that can run code. Keras 2's safe mode misses most of these."""
    for item in _objects(config):
        kind = str(item.get("class_name")).rpartition(">")[2]
        if kind in ("Lambda", "__lambda__") or "lambda" in item.values():
            return "a Lambda layer"
        if item.get("module") and not _LAYER_MODULES.fullmatch(str(item["module"])):
            return f"a call into {item['module']}"
        for key in ("function", "cls_symbol"):
            if key in item and not _PLAIN_FUNCTIONS.fullmatch(str(item[key])):
                return f"a call of tf.{item[key]}"
        if "node_def" in item:
            op = item["node_def"].get("op") if isinstance(item["node_def"], dict) else "an op"
            if not _PLAIN_OPS.fullmatch(str(op)):
                return f"a call of {op}"
    return None


def _objects(config: Any) -> Iterator[dict[str, Any]]:
    if isinstance(config, dict):
        yield config
        config = list(config.values())
    for item in config if isinstance(config, list) else ():
        yield from _objects(item)
