"""Finds the fastest gradients that agree with the model, and checks that they can be trusted."""

import math
from dataclasses import dataclass, field

import numpy as np
import torch
from scipy.special import expit
from torch import Tensor

from pixelaudit.attacks.faint.base import FaintAttack
from pixelaudit.cone.backward import before_squashing, differentiable
from pixelaudit.cone.bfloat16 import in_bfloat16
from pixelaudit.cone.dense import whole_cost
from pixelaudit.cone.gradients import Aims, Gradients, Seen
from pixelaudit.cone.graph import Graph
from pixelaudit.cone.network import natural_batch
from pixelaudit.core.arrays import Floats, Pixels
from pixelaudit.core.errors import one_line
from pixelaudit.core.goal import Goal, softmax
from pixelaudit.engine.cohort import Eye
from pixelaudit.engine.evaluators import ScoringOptions, batch_of
from pixelaudit.engine.probes import probe_pair
from pixelaudit.engine.selfcheck import agrees
from pixelaudit.engine.torch_scoring import folded_graph, gains_from_bfloat16
from pixelaudit.engine.verify import Judge, fastest_judge
from pixelaudit.models import Model
from pixelaudit.models.torch_module import TorchBackend, to_numpy

# Rounding flips a few ReLUs, so even a good low-precision gradient is not parallel to the true one.
_LEAST_COSINE = 0.8
_MISLEADING = (
    "The model's gradients point the wrong way, so gradient attacks will overstate its "
    "robustness; square reads scores only."
)


@dataclass
class Scores:
    """An eye for a model that gives scores alone."""

    model: Model
    batch_size: int
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))

    def __call__(
        self, images: Tensor, aims: Aims, soft: bool, gradient: bool, zoom: Tensor | None = None
    ) -> Seen:
        logits = torch.from_numpy(self.model.logits(images.byte().numpy())).float()
        return Seen(logits, aims.loss(logits, soft), None)


@dataclass
class Sight:
    judge: Judge
    scores: Scores
    cohort_size: int  # how many searches advance together
    exact: Gradients | None = None
    rough: Gradients | None = None  # in bfloat16
    reason: str = "the model as it is"
    problem: str = ""  # why gradient attacks cannot work
    notes: list[str] = field(default_factory=list)

    def eye_for(self, attack: FaintAttack) -> Eye:
        # Only a fixed budget can bear low precision: the rest is decided at the boundary.
        is_rough = attack.needs_gradients and attack.threat_model.limit is not None
        return (self.rough if is_rough else None) or self.exact or self.scores


@torch.inference_mode(False)  # weights that are folded in that mode would give no gradients
def look_into(model: Model, image: Pixels, options: ScoringOptions) -> Sight:
    """The checks are of the bare model. A defence gets a stand-in for its gradient."""
    backend = model.backend if isinstance(model.backend, TorchBackend) else None
    on_gpu = backend is not None and backend.like.is_cuda
    size = batch_of(image, 2**23, most=2048) if on_gpu else batch_of(image, 2**17, least=8)
    size = options.batch_size or 2 ** int(math.log2(size))
    cohort_size = size * (1 if on_gpu else 2)
    judge = Judge(model) if backend is None else fastest_judge(model, image, size)
    sight = Sight(judge, Scores(model, size), cohort_size)
    if backend is None:
        sight.problem = "it gives scores alone"
        return sight

    _find_gradients(sight, model.bare, backend, image, options)
    for eye in filter(None, (sight.exact, sight.rough)):
        eye.defence = model.defence
    return sight


def _find_gradients(
    sight: Sight, model: Model, backend: TorchBackend, image: Pixels, options: ScoringOptions
) -> None:
    probes, size = _Probes(model, image), sight.scores.batch_size
    # Kernels round differently for one small image. A second costs little beside their overheads.
    smallest = 2 if image.size <= 2**14 else model.smallest_batch

    def through(graph: Graph) -> Gradients:
        bare = before_squashing(graph) if model.output != "logits" else None
        batch = min(natural_batch(graph, backend.like, least=8), size)
        forward, form = differentiable(bare or graph, batch), "logits" if bare else kind
        return Gradients(forward, form, backend, options.batch_size or batch, smallest)

    kind, seen = model.output or "logits", None
    try:
        plain = Gradients(lambda x: backend.forward(x.contiguous()), kind, backend, size, smallest)
        seen, sight.exact = probes.see(plain), plain
    except Exception as error:  # there are many ways to leave autograd, each with its own error
        sight.problem = f"autograd cannot follow it ({one_line(error, 120)})"
    try:
        if options.evaluator != "dense":
            folded = through(graph := folded_graph(backend, image))
            if probes.prefers(folded, fast := probes.see(folded), seen):
                sight.exact, seen = folded, fast
                sight.reason, sight.problem = "the folded graph", ""
                if gains_from_bfloat16(whole_cost(graph), backend.like, options):
                    rough = through(in_bfloat16(graph))
                    is_close = _cosines(probes.see(rough), seen)[-1] >= _LEAST_COSINE
                    sight.rough = rough if is_close else None
    except Exception as error:  # whatever the shortcut trips on, the module itself still works
        sight.reason += f" ({one_line(error, 120)})"
    if sight.exact is None or seen is None:
        return
    if not _slopes(seen).any() and not probes.slopes_anywhere(sight.exact):
        sight.problem = "its gradient is zero or NaN, as when a model rounds its input or saturates"
    elif not model.is_random and (probes.rise(sight.exact, seen) < 0).all():
        sight.notes.append(_MISLEADING)


class _Probes:
    """The first image and a synthetic one, with the model's answers."""

    def __init__(self, model: Model, image: Pixels) -> None:
        self._model = model
        self._images = probe_pair(image)
        self._logits = model.logits(self._images)
        self._goals = [Goal(int(row.argmax())) for row in self._logits]

    def see(self, eye: Gradients, step: Tensor | None = None, gradient: bool = False) -> Seen:
        images = torch.from_numpy(self._images).to(eye.device).float()
        images = images if step is None else (images + step).clamp(0, 255)
        aims = Aims.of(self._goals, self._logits.shape[1], eye.device)
        return eye(images, aims, soft=True, gradient=gradient or step is None)

    def prefers(self, folded: Gradients, fast: Seen, own: Seen | None) -> bool:
        """Whether the folded graph has the model's scores, and a gradient at least as good.

        They differ where the model stops its gradient, or defines one for a step that has none.
        """
        if self._model.output == "sigmoids":
            found = to_numpy(fast.logits.sigmoid())
            is_same = np.allclose(found, expit(self._logits), rtol=1e-2, atol=1e-6)
        elif self._model.output == "logits":
            is_same = agrees(to_numpy(fast.logits), self._logits)
        else:
            found = to_numpy(fast.logits.softmax(1))
            is_same = np.allclose(found, softmax(self._logits), rtol=1e-2, atol=1e-6)
        if not is_same or own is None or (_cosines(fast, own) > 0.99).all():
            return is_same
        is_steeper = np.nansum(self.rise(folded, fast) - self.rise(folded, own)) >= 0
        return bool(is_steeper and _slopes(fast).any())

    def slopes_anywhere(self, eye: Gradients) -> bool:
        """A model may saturate on both probes, and not between them or nearer to grey."""
        images = torch.from_numpy(self._images).to(eye.device).float()
        ends = images.flip(0), torch.full_like(images, 128)
        steps = ((end - images) * share for end in ends for share in (0.25, 0.5, 0.75, 0.9))
        return any(_slopes(self.see(eye, step, gradient=True)).any() for step in steps)

    def rise(self, eye: Gradients, seen: Seen) -> Floats:
        """How much higher each probe's loss is one grey level uphill than one downhill."""
        assert seen.gradient is not None
        uphill = seen.gradient.sign()
        return to_numpy(self.see(eye, uphill).loss - self.see(eye, -uphill).loss)


def _slopes(seen: Seen) -> Floats:
    assert seen.gradient is not None
    return to_numpy(seen.gradient.flatten(1)).astype(np.float64)


def _cosines(one: Seen, other: Seen) -> Floats:
    """Between the gradients of each probe. Two zero gradients agree."""
    first, second = _slopes(one), _slopes(other)
    lengths = np.linalg.norm(first, axis=1) * np.linalg.norm(second, axis=1)
    alike = (first == second).all(axis=1).astype(float)
    cosines: Floats = np.divide((first * second).sum(axis=1), lengths, out=alike, where=lengths > 0)
    return cosines
