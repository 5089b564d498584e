"""`save_model`: a defended model as a file that runs without pixelaudit."""

import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pixelaudit.core.arrays import Floats, Pixels
from pixelaudit.core.errors import InputError, as_input_error, require_extra
from pixelaudit.core.files import refuse_used_file, replacing
from pixelaudit.core.logits import TOLERANCE, disagreement
from pixelaudit.data import open_data
from pixelaudit.deploy.module import Standalone
from pixelaudit.engine.prepare import prepare
from pixelaudit.engine.subjects import read_item
from pixelaudit.models import Model, as_model
from pixelaudit.oracle.probes import cloudy_image

_COMPARED = 8
Reader = Callable[[Tensor], Floats]  # runs the saved file


def save_model(model: Any, path: str | os.PathLike[str], images: Any = None) -> Path:
    """Write a model with its preprocessing and defences as a `.pt2` or `.onnx` file.

    The file takes floats (N, C, H, W) in grey levels, at the model's input size, and gives logits
    less any threshold. It is kept only if it agrees with the model on some synthetic images, and
    on a few of `images`. Those also give the size, if the model does not state one.
    """
    path, writers = Path(path).expanduser(), {".pt2": _write_pt2, ".onnx": _write_onnx}
    if path.suffix not in writers:
        raise InputError(f"a model is saved as a .pt2 or .onnx file, which {path.name} is not")
    refuse_used_file(path)
    model, probes = _with_probes(as_model(model), images)
    if model.is_random or model.asks_alone:
        raise InputError(
            f"{model.name} cannot be saved, because it is random or depends on its batch, so a "
            "file cannot be shown to give the same answers"
        )
    module, expected = Standalone(model, probes[0]), model.rule.shifted(model.logits(probes))
    planes = torch.from_numpy(probes).permute(0, 3, 1, 2).contiguous().float()
    with replacing(path) as draft, warnings.catch_warnings(action="ignore"):
        with as_input_error(f"PyTorch cannot export {model.name}", Exception):
            read = writers[path.suffix](module, planes[:2].clone(), draft)
            found = np.concatenate([read(planes[:1]), read(planes[1:])])
        if not (error := disagreement(found, expected)) <= TOLERANCE:
            raise InputError(
                f"{model.name} was not saved, because the file's scores differed from its own by "
                f"{error:.1e} of the largest"
            )
    return path


def _with_probes(model: Model, images: Any) -> tuple[Model, Pixels]:
    rng = np.random.default_rng(0)
    if images is None and model.framing.size is None:
        raise InputError(f"{model.name} does not state its input size: give it (--size), or images")
    if images is None:
        images = cloudy_image((*(model.framing.size or ()), model.framing.channels or 3), rng)[None]
    dataset = open_data(images)
    indices = dataset.sample(_COMPARED, 0)
    setup = prepare(model, dataset, indices, [])
    given = [item.clean for i in indices if (item := read_item(setup, i)).clean is not None]
    noise = rng.integers(256, size=setup.first.shape, dtype=np.uint8)
    return setup.model, np.stack([*given, noise, cloudy_image(noise.shape, rng)])


def _write_pt2(module: Standalone, example: Tensor, path: Path) -> Reader:
    batch = ({0: torch.export.Dim.AUTO},)
    torch.export.save(torch.export.export(module, (example,), dynamic_shapes=batch), path)
    saved = torch.export.load(path).module()
    return lambda planes: np.asarray(saved(planes).detach())


def _write_onnx(module: Standalone, example: Tensor, path: Path) -> Reader:
    require_extra("onnx", "onnx", "onnxruntime")
    import onnxruntime

    axes = {"pixels": {0: "images"}, "logits": {0: "images"}}
    torch.onnx.export(
        module, (example,), path, input_names=["pixels"], output_names=["logits"],
        dynamic_axes=axes, dynamo=False,
    )  # fmt: skip
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return lambda planes: np.asarray(session.run(None, {"pixels": planes.numpy()})[0])
