"""A `torch.export` archive, `.pt2`."""

import io
from pathlib import Path
from typing import Any, cast

import torch

from pixelaudit.core.errors import InputError, as_input_error
from pixelaudit.core.files import require_modest_archive
from pixelaudit.models.outputs import named_outputs
from pixelaudit.models.request import Loaded, Wanted, existing_file
from pixelaudit.models.signature import Signature, read_signature


def load(text: str, wanted: Wanted) -> Loaded:
    path = existing_file(text)
    if not wanted.trust:
        raise InputError(f"loading {path} can run code that is in it: add --trust if it is yours")
    require_modest_archive(path)
    with as_input_error(f"{path} is not a readable torch.export archive", Exception):
        program = torch.export.load(path)
        module = _module_of(program)
    names = program.graph_signature.user_inputs
    inputs = [node.meta["val"] for node in program.graph.nodes if node.name in names]
    if len(inputs) != 1 or not inputs[0].is_floating_point():
        raise InputError(f"{path} must take one tensor of floats")
    if any(map(_is_training, program.graph.nodes)):
        raise InputError(f"{path} was exported in training mode: export it again after .eval()")
    signature = read_signature(text, inputs[0].shape, wanted)
    return Loaded(
        _Frozen(module, signature, path.resolve()), signature.framing, layout=signature.layout
    )


def _module_of(program: Any) -> torch.nn.Module:
    module = program.module(check_guards=False)
    module.validate_inputs = False
    return cast(torch.nn.Module, module)


def _rebuilt(archive: bytes, signature: Signature, state: dict[str, torch.Tensor]) -> "_Frozen":
    frozen = _Frozen(_module_of(torch.export.load(io.BytesIO(archive))), signature, archive)
    frozen.load_state_dict(state)
    return frozen.to(next((tensor.device for tensor in state.values()), "cpu"))


def _is_training(node: Any) -> bool:
    formals = getattr(getattr(node.target, "_schema", None), "arguments", ())
    given = dict(zip((formal.name for formal in formals), node.args, strict=False)) | node.kwargs
    return bool(given.get("training") or (given.get("train") and given.get("p")))


class _Frozen(torch.nn.Module):
    """An exported graph has no modes, and its batch size may be written into it."""

    def __init__(self, graph: torch.nn.Module, signature: Signature, archive: Path | bytes) -> None:
        super().__init__()
        self.graph, self._signature, self._archive = graph, signature, archive
        self._takes_any_batch = None if signature.batch else True
        for part in self.modules():
            part.training = False

    def __reduce__(self) -> tuple[Any, ...]:
        """Its graph cannot be pickled, so it travels as its archive."""
        archive = self._archive.read_bytes() if isinstance(self._archive, Path) else self._archive
        return _rebuilt, (archive, self._signature, self.state_dict())

    def train(self, mode: bool = True) -> "_Frozen":
        return self

    def forward(self, images: torch.Tensor) -> dict[str, torch.Tensor]:
        if self._takes_any_batch is None:
            self._takes_any_batch = self._batch_is_free(images[0])
        return self._call(images) if self._takes_any_batch else self._in_parts(images)

    def _batch_is_free(self, image: torch.Tensor) -> bool:
        """Most graphs fix the size only in their declaration, and are far faster without it."""
        count = (self._signature.batch or 1) + 1
        images = torch.stack(
            [image.detach() * (1 - index / count) + index for index in range(count)]
        )
        try:
            whole, parts = self._call(images), self._in_parts(images)
            return all(torch.allclose(whole[n], parts[n], rtol=1e-3, atol=1e-4) for n in parts)
        except (RuntimeError, ValueError, KeyError):
            return False

    def _in_parts(self, images: torch.Tensor) -> dict[str, torch.Tensor]:
        size = self._signature.batch or 1
        padded = torch.cat([images, images[[0] * (-len(images) % size)]])
        parts = [self._call(part) for part in torch.split(padded, size)]
        return {name: torch.cat([p[name] for p in parts])[: len(images)] for name in parts[0]}

    def _call(self, images: torch.Tensor) -> dict[str, torch.Tensor]:
        shaped = images.reshape(self._signature.shape_for(images.shape))
        outputs = named_outputs(self.graph(images if self._signature.form == "images" else shaped))
        # A graph for one image may have no batch axis.
        return {
            name: output if output.shape[:1] == images.shape[:1] else output[None]
            for name, output in outputs.items()
            if torch.is_tensor(output)
        }
