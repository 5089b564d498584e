"""Finds the fastest gradients that agree with the model, and checks that they can be trusted."""

from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from pixelaudit.core.arrays import Pixels
from pixelaudit.core.errors import ModelError
from pixelaudit.graph.program import UnsupportedError
from pixelaudit.models import Model
from pixelaudit.models.torch_module import TorchBackend
from pixelaudit.oracle.criterion import Criterion
from pixelaudit.oracle.forms import Form, Gradient, tensor_form
from pixelaudit.oracle.probes import probe_pair
from pixelaudit.oracle.twin import Twin

# Rounding flips a few ReLUs, so even a good low-precision gradient is not parallel to the true one.
_LEAST_COSINE = 0.8


@dataclass
class Gradients:
    exact: Form | None = None
    rough: Form | None = None  # in bfloat16
    route: str = "the model as it is"
    problem: str = ""  # why gradient attacks cannot work
    are_misleading: bool = False


def module_form(model: Model, batch_size: int, smallest_batch: int = 1) -> Form:
    """The user's module as it is, with its own gradients."""
    backend, smallest = model.backend, max(smallest_batch, model.smallest_batch)
    assert isinstance(backend, TorchBackend)

    def run(pixels: Tensor) -> Tensor:
        with torch.inference_mode(False), torch.set_grad_enabled(pixels.requires_grad):
            return backend.forward(pixels.contiguous())

    return tensor_form(run, model.output or "logits", backend, batch_size, smallest, is_users=True)


def find_gradients(model: Model, image: Pixels, twin: Twin | None, batch_size: int) -> Gradients:
    """Tried on the first image and a synthetic one."""
    assert isinstance(model.backend, TorchBackend)
    logits = model.logits(pair := probe_pair(image))
    images = torch.from_numpy(pair).to(model.backend.like.device).float()
    criterion = Criterion(torch.from_numpy(logits).argmax(1).to(images.device))

    def at(form: Form, step: Tensor | float = 0) -> Gradient:
        moved = (images + step).clamp(0, 255)
        return form.value_and_grad(moved, lambda found, part: criterion[part].log_odds(found))

    def rise(form: Form, gradient: Tensor) -> Tensor:
        """How much higher each probe's loss is one grey level uphill than one downhill."""
        up, down = (form((images + side * gradient.sign()).clamp(0, 255)) for side in (1, -1))
        return criterion.log_odds(up) - criterion.log_odds(down)

    def is_at_least_as_good(form: Form, fast: Tensor, own: Tensor) -> bool:
        """They differ where the model stops its gradient, or defines one for a step without."""
        if (_cosines(fast, own) > 0.99).all():
            return True
        return bool(fast.any() and (rise(form, fast) - rise(form, own)).nansum() >= 0)

    found, gradient = Gradients(), None
    try:
        plain = module_form(model, batch_size, 2 if image.size <= 2**14 else 1)
        found.exact, gradient = plain, at(plain).gradient
    except ModelError as error:
        found.problem = f"autograd cannot follow it ({error!s:.120})"
    try:
        if twin is not None:
            fast = at(folded := twin.gradient_form(batch_size))
            twin.require_same_scores(fast.logits, logits, "folded graph")
            if gradient is None or is_at_least_as_good(folded, fast.gradient, gradient):
                found, gradient = Gradients(folded, route="the folded graph"), fast.gradient
                with suppress(NotImplementedError):  # some call has no bfloat16 form
                    if twin.gains_from_bfloat16():
                        rough = twin.gradient_form(batch_size, is_rough=True)
                        is_close = _cosines(at(rough).gradient, gradient)[-1] >= _LEAST_COSINE
                        found.rough = rough if is_close else None
    except UnsupportedError as error:
        found.route += f" ({error})"
    if found.exact is None or gradient is None:
        return found
    # A model may saturate on both probes, and not between them or nearer to grey.
    ends = images.flip(0), torch.full_like(images, 128)
    steps = ((end - images) * share for end in ends for share in (0.25, 0.5, 0.75, 0.9))
    with suppress(ModelError):  # the attacks will meet the same failure, image by image
        if not gradient.any() and not any(at(found.exact, step).gradient.any() for step in steps):
            found.problem = (
                "its gradient is zero or NaN, as when a model rounds its input or saturates"
            )
        elif not model.is_random:
            found.are_misleading = bool((rise(found.exact, gradient) < 0).all())
    return found


def _cosines(one: Tensor, other: Tensor) -> Tensor:
    """Between the gradients of each probe. Two zero gradients agree."""
    first, second = one.flatten(1).double(), other.flatten(1).double()
    cosines = functional.cosine_similarity(first, second, eps=1e-150)
    return cosines.where((first != second).any(1), 1)
