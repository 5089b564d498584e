"""A `torch.nn.Module` with its preprocessing. The module is used as found and left so."""

import copy
import hashlib
import itertools
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from pixelaudit.core.arrays import Floats, Pixels
from pixelaudit.core.errors import InputError
from pixelaudit.models.model import Model
from pixelaudit.models.outputs import named_outputs
from pixelaudit.models.preprocessing import Preprocessing
from pixelaudit.models.provenance import Provenance
from pixelaudit.models.request import Loaded
from pixelaudit.models.weights import load_weights


class TorchBackend:
    @torch.inference_mode(False)  # constants made in that mode would block gradients
    def __init__(
        self, module: torch.nn.Module, preprocessing: Preprocessing, channels_last: bool
    ) -> None:
        mean, std, self._scale, self._bgr = preprocessing
        self.module, self._is_nhwc = module, channels_last
        self._output_name: str | None = None
        self._copies_alone: int | None = None
        self._takes_one_image = False
        # An empty tensor with the dtype and device that the module computes in.
        self.like = next(
            (t for t in _tensors(module) if t.is_floating_point()), torch.empty(0)
        ).new_empty(0)
        self._mean, self._std = (self.like.new_tensor(v).view(-1, 1, 1) for v in (mean, std))

    @torch.inference_mode(False)
    def on(self, device: str) -> "TorchBackend":
        """Itself if it is there already, and otherwise a copy."""
        if self.like.device == (place := device_named(device)):
            return self
        moved = copy.copy(self)
        moved.module = copy.deepcopy(self.module).to(place)
        moved.like, moved._mean, moved._std = (
            t.to(place) for t in (self.like, self._mean, self._std)
        )
        return moved

    def asked_as(self, output_name: str | None, copies_alone: int | None) -> "TorchBackend":
        """With `copies_alone`, `forward` shows it each image in a batch of that many copies."""
        chosen = copy.copy(self)
        chosen._output_name, chosen._copies_alone = output_name, copies_alone
        return chosen

    def one_at_a_time(self) -> "TorchBackend":
        """For a module that has a batch of one written into it."""
        single = copy.copy(self)
        single._takes_one_image = True
        return single

    @property
    def precision(self) -> str:
        return str(self.like.dtype).removeprefix("torch.")

    @property
    def is_half_precision(self) -> bool:
        return self.like.element_size() < 4

    def weights_digest(self) -> str:
        digest = hashlib.sha256()
        for tensor in _weights(self.module):
            if torch.is_tensor(tensor) and tensor.layout == torch.strided:
                plain = tensor.int_repr() if tensor.is_quantized else tensor
                digest.update(
                    plain.reshape(-1).contiguous().view(torch.uint8).numpy(force=True).data
                )
        return digest.hexdigest()

    def to_tensor(self, images: Pixels) -> torch.Tensor:
        """Floats (N, C, H, W) on the 0..255 scale, with channels last in memory."""
        return torch.from_numpy(images).to(self.like.device).permute(0, 3, 1, 2).to(self.like.dtype)

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        """The scores, by preprocessing and module together. Call it within `evaluating`."""
        if self._copies_alone is None:
            return self._scores(pixels)
        copies = (image.repeat(self._copies_alone, 1, 1, 1) for image in pixels)
        return torch.stack([self._scores(c).reshape(len(c), -1)[0] for c in copies])

    def _scores(self, pixels: torch.Tensor) -> torch.Tensor:
        outputs = self._outputs(pixels)
        scores: torch.Tensor = outputs[self._output_name or next(iter(outputs))]
        return scores

    def _outputs(self, pixels: torch.Tensor) -> dict[str, Any]:
        inputs = (pixels.flip(1) if self._bgr else pixels) / (255 / self._scale)
        inputs = (inputs - self._mean) / self._std
        inputs = inputs.permute(0, 2, 3, 1).contiguous() if self._is_nhwc else inputs
        if not self._takes_one_image:
            return named_outputs(self.module(inputs))
        each = [named_outputs(self.module(image)) for image in torch.split(inputs, 1)]
        return {
            name: torch.cat([outputs[name].reshape(1, -1) for outputs in each])
            for name, output in each[0].items()
            if torch.is_tensor(output)
        }

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        # A frozen TorchScript module has no mode.
        modes = [
            (part, part.training) for part in self.module.modules() if hasattr(part, "training")
        ]
        training = any(mode for _, mode in modes)
        try:
            if training:
                self.module.eval()
            with true_float32(self.like.device):
                yield
        finally:
            for part, mode in modes if training else ():
                part.training = mode

    def __call__(self, images: Pixels) -> dict[str, Any]:
        return self._arrays(self.to_tensor(images).clone(memory_format=torch.contiguous_format))

    def channels_last(self, images: Pixels) -> dict[str, Any]:
        """The same call with the batch laid out as convolutions like it. Not all models take it."""
        return self._arrays(self.to_tensor(images))

    def _arrays(self, pixels: torch.Tensor) -> dict[str, Any]:
        # The module may keep tensors, or use autograd, and inference mode would spoil both.
        with self.evaluating(), torch.inference_mode(False), torch.no_grad():
            outputs = self._outputs(pixels)
        return {
            name: to_numpy(output) if torch.is_tensor(output) else output
            for name, output in outputs.items()
            if self._output_name in (None, name)
        }


def _tensors(module: torch.nn.Module) -> Iterator[torch.Tensor]:
    return itertools.chain(module.parameters(), module.buffers())


def _weights(module: torch.nn.Module) -> Iterator[Any]:
    """A quantised layer packs its weights in a tuple, and freezing makes them constants."""
    for value in module.state_dict().values():
        yield from value if isinstance(value, tuple) else [value]
    if isinstance(module, torch.jit.ScriptModule) and not module.state_dict():
        yield from module.code_with_constants[1].const_mapping.values()


def to_numpy(scores: torch.Tensor) -> Floats:
    is_half = scores.dtype in (torch.float16, torch.bfloat16)
    return (scores.float() if is_half else scores).numpy(force=True)


@contextmanager
def true_float32(device: torch.device) -> Iterator[None]:
    """On a GPU, convolutions keep only ten bits of each number unless told otherwise."""
    backends: Any = torch.backends
    kinds = [backends.cudnn.conv, backends.cuda.matmul] if device.type == "cuda" else []
    before = [kind.fp32_precision for kind in kinds]
    try:
        for kind in kinds:
            kind.fp32_precision = "ieee"
        yield
    finally:
        for kind, precision in zip(kinds, before, strict=True):
            kind.fp32_precision = precision


def wrap_module(
    loaded: Loaded,
    name: str,
    preprocessing: Mapping[str, Any],
    weights: str | os.PathLike[str] | None,
    device: str,
    is_ours: bool,
) -> Model:
    """`is_ours` says that we built the module. Anyone else's is copied before it is changed."""
    module, framing = loaded.network, loaded.framing
    target = None if device == "auto" and not is_ours else device_named(device)
    moves = target is not None and any(t.device != target for t in _tensors(module))
    if not is_ours and (moves or weights is not None):
        module = copy.deepcopy(module)
    if weights is not None:
        load_weights(module, weights)
    if moves:
        module.to(target)
    if is_ours:
        module.eval()
    checked = Preprocessing.checked(preprocessing, framing.channels)
    if checked.needs_colour:
        framing = replace(framing, channels=3)
    backend = TorchBackend(module, checked, channels_last=loaded.layout == "nhwc")
    layout = "nhwc" if loaded.layout == "nhwc" else None
    provenance = Provenance(checked, layout, device=str(backend.like.device))
    return Model(backend, name, framing, provenance=provenance)


def why_not_a_classifier(module: Any) -> str:
    """What timm, torchvision and transformers say of a model whose argmax decides nothing."""
    while isinstance(module, torch.nn.Sequential) and len(module):
        module = module[-1]
    config = getattr(module, "config", None)
    task = getattr(config, "problem_type", None)
    if task == "multi_label_classification":
        return "its head is multi-label, so each label has a threshold of its own"
    if task == "regression" or (task is None and getattr(config, "num_labels", None) == 1):
        return "its head is for regression"
    if not type(module).__module__.startswith(("timm.", "torchvision.")):
        return ""
    name, last = next(reversed(list(module.named_children())), ("", None))
    is_cut = name in ("fc", "head", "heads", "classifier") and isinstance(last, torch.nn.Identity)
    # A head of the user's own may have been put in after `num_classes=0`.
    is_empty = getattr(module, "num_classes", None) == 0 and isinstance(
        module.get_classifier(), torch.nn.Identity
    )
    return "it has no head, so it gives features" if is_cut or is_empty else ""


def device_named(device: str) -> torch.device:
    if device == "auto":
        return device_named("cuda" if torch.cuda.is_available() else "cpu")
    kind, _, number = device.partition(":")
    if device == "cpu":
        return torch.device("cpu")
    if kind != "cuda" or not (number or "0").isdecimal():
        raise InputError(f"device must be auto, cpu, cuda or cuda:N, not {device!r}")
    if int(number or 0) >= torch.cuda.device_count():
        raise InputError(f"there is no {device} device here")
    return torch.device("cuda", int(number) if number else torch.cuda.current_device())
