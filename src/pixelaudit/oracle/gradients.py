"""Finds the fastest gradients that agree with the model, and checks that they can be trusted."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from pixelaudit.core.arrays import Pixels
from pixelaudit.core.errors import ModelError
from pixelaudit.graph.program import UnsupportedError
from pixelaudit.graph.straight_through import StraightThrough
from pixelaudit.models import Model
from pixelaudit.models.torch_module import TorchBackend
from pixelaudit.oracle.criterion import Criterion
from pixelaudit.oracle.forms import Form, Gradient, tensor_form
from pixelaudit.oracle.probes import probe_pair
from pixelaudit.oracle.twin import Twin

# Rounding flips a few ReLUs, so even a good low-precision gradient is not parallel to the true one.
_LEAST_COSINE = 0.8
# In grey levels. The longer step also moves a model that rounds coarsely.
_TEST_STEPS = 1, 4
_STRAIGHT = ", with straight-through gradients"


@dataclass
class Gradients:
    exact: Form | None = None
    rough: Form | None = None  # in bfloat16
    route: str = "the model as it is"
    problem: str = ""  # why gradient attacks cannot work
    are_misleading: bool = False
    for_one_image: Callable[[], Form] | None = None  # builds `exact` with kernels that suit one


def module_form(
    model: Model,
    batch_size: int,
    smallest_batch: int = 1,
    mode: Callable[[], AbstractContextManager[object]] = nullcontext,
) -> Form:
    """The user's module as it is, with its own gradients unless `mode` gives it others."""
    backend, smallest = model.backend, max(smallest_batch, model.smallest_batch)
    assert isinstance(backend, TorchBackend)

    def run(pixels: Tensor) -> Tensor:
        is_followed = pixels.requires_grad
        with (
            torch.inference_mode(False),
            torch.set_grad_enabled(is_followed),
            mode() if is_followed else nullcontext(),
        ):
            return backend.forward(pixels.contiguous())

    return tensor_form(run, model.output or "logits", backend, batch_size, smallest, is_users=True)


def find_gradients(model: Model, image: Pixels, twin: Twin | None, batch_size: int) -> Gradients:
    """The best of the model's own gradient and of those that pass straight through its steps."""
    choice = _Choice(model, image, batch_size)
    choice.try_module()
    if twin is None or not choice.try_graph(twin):
        choice.try_module_straight_through()
    return choice.checked()


class _Choice:
    """Tries each way to a gradient on the first image and a synthetic one, and keeps the best."""

    def __init__(self, model: Model, image: Pixels, batch_size: int) -> None:
        assert isinstance(model.backend, TorchBackend)
        self._model, self._module, self._batch_size = model, model.backend.module, batch_size
        self._module_form = partial(module_form, model, batch_size, 2 if image.size <= 2**14 else 1)
        self._logits = model.logits(pair := probe_pair(image))
        device = model.backend.like.device
        self._images = torch.from_numpy(pair).to(device).float()
        self._criterion = Criterion(torch.from_numpy(self._logits).argmax(1).to(device))
        # Each pass of a random model gets the same draws, so that passes can be compared.
        self._same_draws = partial(torch.random.fork_rng, [device] if device.type == "cuda" else [])
        self._found, self._gradient = Gradients(), torch.zeros_like(self._images)

    def try_module(self) -> None:
        try:
            self._gradient = self._at(form := self._module_form()).gradient
            self._found.exact = form
        except ModelError as error:
            self._found.problem = f"autograd cannot follow it ({error!s:.120})"

    def try_graph(self, twin: Twin) -> bool:
        """Whether the graph gave a gradient, be it the best or not."""
        problems = []
        for with_thresholds in (choices := [False, True][: 1 + twin.has_thresholds]):
            try:
                found = self._at(form := twin.gradient_form(self._batch_size, with_thresholds))
                twin.require_same_scores(found.logits, self._logits, "folded graph")
            except UnsupportedError as error:
                problems.append(error)
                continue
            is_same = self._is_same(found.gradient)
            if (is_same and not with_thresholds) or self._is_better(form, found.gradient):
                route = "the folded graph" if is_same else f"the folded graph{_STRAIGHT}"
                self._found, self._gradient = Gradients(form, route=route), found.gradient
                self._found.for_one_image = partial(twin.gradient_form, 1, with_thresholds)
                self._try_bfloat16(twin, with_thresholds)
        if len(problems) == len(choices):
            self._found.route += f" ({problems[-1]})"
        return len(problems) < len(choices)

    def try_module_straight_through(self) -> None:
        state = [*self._module.parameters(), *self._module.buffers()]
        route = self._found.route + _STRAIGHT
        for with_thresholds in (False, True):
            form = self._module_form(partial(StraightThrough, with_thresholds, state))
            with suppress(ModelError):
                if self._is_better(form, gradient := self._at(form).gradient):
                    self._found, self._gradient = Gradients(form, route=route), gradient

    def checked(self) -> Gradients:
        found, images, gradient = self._found, self._images, self._gradient
        if (form := found.exact) is None:
            return found
        # A model may saturate on both probes, and not between them or nearer to grey.
        ends = images.flip(0), torch.full_like(images, 128)
        steps = ((end - images) * share for end in ends for share in (0.25, 0.5, 0.75, 0.9))
        with suppress(ModelError):  # the attacks will meet the same failure, image by image
            if not gradient.any() and not any(self._at(form, s).gradient.any() for s in steps):
                found.problem = "its gradient is zero or NaN, as when a model saturates"
            elif not self._model.is_random:
                found.are_misleading = all(
                    (self._rise(form, gradient, levels) < 0).all() for levels in _TEST_STEPS
                )
        return found

    def _try_bfloat16(self, twin: Twin, with_thresholds: bool) -> None:
        with suppress(NotImplementedError):  # some call has no bfloat16 form
            if twin.gains_from_bfloat16():
                rough = twin.gradient_form(self._batch_size, with_thresholds, is_rough=True)
                if _cosines(self._at(rough).gradient, self._gradient)[-1] >= _LEAST_COSINE:
                    self._found.rough = rough

    def _is_same(self, gradient: Tensor) -> bool:
        is_parallel = (_cosines(gradient, self._gradient) > 0.99).all()
        return self._found.exact is not None and bool(is_parallel)

    def _is_better(self, form: Form, gradient: Tensor) -> bool:
        """They differ where the model stops its gradient, or defines one for a step without."""
        if self._found.exact is None:
            return True
        if not gradient.any() or self._is_same(gradient):
            return False
        gains = (
            (self._rise(form, gradient, levels) - self._rise(form, self._gradient, levels)) / levels
            for levels in _TEST_STEPS
        )
        return not self._gradient.any() or sum(float(gain.nansum()) for gain in gains) >= 0

    def _at(self, form: Form, step: Tensor | float = 0) -> Gradient:
        moved, criterion = (self._images + step).clamp(0, 255), self._criterion
        with self._same_draws():
            return form.value_and_grad(moved, lambda found, part: criterion[part].log_odds(found))

    def _rise(self, form: Form, gradient: Tensor, levels: int) -> Tensor:
        """How much higher each probe's loss is so many grey levels uphill than downhill."""

        def loss(step: int) -> Tensor:
            with self._same_draws():
                logits = form((self._images + step * gradient.sign()).clamp(0, 255))
            return self._criterion.log_odds(logits)

        return loss(levels) - loss(-levels)


def _cosines(one: Tensor, other: Tensor) -> Tensor:
    """Between the gradients of each probe. Two zero gradients agree."""
    first, second = one.flatten(1).double(), other.flatten(1).double()
    cosines = functional.cosine_similarity(first, second, eps=1e-150)
    return cosines.where((first != second).any(1), 1)
