"""A PyTorch model's twin: its graph, and the faster forms that are built from that."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import expit
from torch import Tensor

from pixelaudit.core.arrays import Floats, Pixels, corner_colours
from pixelaudit.core.logits import TOLERANCE, TOLERANCE_AFTER_STEPS, disagreement, softmax
from pixelaudit.graph.backward import before_squashing, differentiable
from pixelaudit.graph.bfloat16 import has_bfloat16, in_bfloat16
from pixelaudit.graph.capture import capture
from pixelaudit.graph.dense import whole_cost
from pixelaudit.graph.network import ConeNetwork, DenseNetwork, natural_batch
from pixelaudit.graph.program import Graph, UnsupportedError, in_order
from pixelaudit.graph.simplify import simplify
from pixelaudit.graph.straight_through import is_threshold, rounds
from pixelaudit.models import Model
from pixelaudit.models.torch_module import TorchBackend, to_numpy
from pixelaudit.oracle.criterion import Criterion
from pixelaudit.oracle.edits import Edits, EditScorer, colours_at
from pixelaudit.oracle.files.patches import PatchScorer
from pixelaudit.oracle.forms import Form, tensor_form
from pixelaudit.oracle.probes import cloudy_image
from pixelaudit.oracle.scorers import ConeScorer, DenseScorer, MixedScorer

# The cone has overheads of its own, so it must save at least this share of the work.
_WORTHWHILE = 0.1
# Multiply-adds for each candidate, below which bfloat16 has little to speed up.
_HEAVY_ON_CPU, _HEAVY_ON_GPU = 1e7, 2e8
# Rounding may scatter the margins of these probes by this share of their real spread, which is a
# correlation of 0.99. Candidates within so many deviations of success are scored again.
_PROBES, _MOST_NOISE, _DOUBT_IN_DEVIATIONS = 32, 0.15, 8
_MOST_SLOTS = 1024


class EditScoring(NamedTuple):
    scorer: EditScorer
    name: str  # "cone" or "dense"
    reason: str
    slots: int
    is_rough: bool = False


class Twin:
    """It raises `UnsupportedError` for what the graph cannot do, or does unlike the model."""

    def __init__(
        self, model: Model, reference: Model, image: Pixels, batch_size: int | None,
        is_rough_allowed: bool,
    ) -> None:  # fmt: skip
        """`reference` is what it must agree with: `model`, or what that was converted from."""
        assert isinstance(model.backend, TorchBackend)
        self._model, self._backend, self._image = reference, model.backend, image
        self._like, self._batch_size = model.backend.like, batch_size
        self._is_rough_allowed = is_rough_allowed and self._like.dtype == torch.float32
        # Kernels round differently for one small image, and a second one costs little.
        self.smallest_batch = 2 if image.size <= 2**14 else model.smallest_batch
        graph = simplify(capture(model.backend.forward, model.backend.to_tensor(image[None])[0]))
        stripped = None if model.output == "logits" else before_squashing(graph)
        self._graph, self.is_stripped = stripped or graph, stripped is not None
        self._kind = "logits" if stripped else model.output or "logits"
        nodes = in_order([self._graph.output])
        self.has_thresholds = any(map(is_threshold, nodes))
        self.has_steps = self.has_thresholds or any(map(rounds, nodes))
        self._tolerance = TOLERANCE_AFTER_STEPS if self.has_steps else TOLERANCE

    def require_same_scores(self, found: Tensor, expected: Floats, name: str) -> float:
        """The error, as a share of the largest logit."""
        logits = to_numpy(found)
        error = disagreement(logits, expected)
        if self.is_stripped:
            squash = expit if self._model.output == "sigmoids" else softmax
            ours, theirs = squash(logits), squash(expected)
            # The model's own probabilities are no finer than this near 1.
            gaps = (np.abs(ours - theirs) - 1e-6).clip(0) / (2 * theirs + 1e-30)
            error = float(gaps.max()) / max(float(np.abs(logits).max()), 1)
        if not error <= self._tolerance:
            raise UnsupportedError(f"its {name} differed from the model by {error:.1e} at start-up")
        return error

    def dense_form(self) -> Form:
        form = self._form(self._folded)
        self._require_same_edits(DenseScorer(form), "folded graph")
        return form

    def gradient_form(self, most: int, with_thresholds: bool, is_rough: bool = False) -> Form:
        graph = in_bfloat16(self._graph) if is_rough else self._graph
        size = min(natural_batch(graph, self._like, least=32), most)
        if self._like.is_cpu and size > 64:
            size //= 2  # the backward pass keeps every map, and fresh memory is slow
        run = differentiable(graph, size, with_thresholds)
        return tensor_form(
            run, self._kind, self._backend, self._batch_size or size, self.smallest_batch
        )

    def gains_from_bfloat16(self, cost: float | None = None) -> bool:
        cost = whole_cost(self._graph) if cost is None else cost
        is_heavy = cost >= (_HEAVY_ON_GPU if self._like.is_cuda else _HEAVY_ON_CPU)
        return self._is_rough_allowed and is_heavy and has_bfloat16(self._like.device)

    def edit_scoring(self, wants_cone: bool, wants_pairs: bool, is_forced: bool) -> EditScoring:
        cone, reason = None, "these attacks set several pixels at once"
        if wants_cone or is_forced:
            cone = ConeNetwork(self._graph, self._like, self._batch_size)
            share = cone.cost / self._folded.cost
            reason = f"a pixel's cone is {min(share, 1):.0%} of the work"
            reason += f", dense from {cone.stopped_at} on" if cone.stopped_at else ""
            cone = cone if share <= 1 - _WORTHWHILE or is_forced else None
        name, scorer = "cone" if cone else "dense", self._scorer(self._folded, cone)
        error = self._require_same_edits(scorer, "cone" if cone else "folded graph", wants_pairs)
        if error > TOLERANCE:  # that would drown the effect of most pixels
            raise UnsupportedError(f"its rounding put the folded graph {error:.1e} off at start-up")
        reason += f"; within {error:.0e} of the model at start-up"
        exact = EditScoring(scorer, name, reason, cone.slots if cone else _MOST_SLOTS)
        if not self.gains_from_bfloat16((cone or self._folded).cost):
            return exact
        if (mixed := self._mixed(exact)) is None:
            return exact._replace(reason=f"{reason}; bfloat16 would blur the ranking")
        return mixed

    def patch_scorer(self) -> PatchScorer:
        """For the pixels of a photo. It builds a cone for each size of patch that it meets."""

        def cone_for(side: int) -> ConeNetwork | None:
            if side >= min(self._image.shape[:2]):
                return None
            cone = ConeNetwork(self._graph, self._like, self._batch_size, side)
            return cone if cone.cost <= (1 - _WORTHWHILE) * self._folded.cost else None

        return PatchScorer(cone_for, self._kind, DenseScorer(self._form(self._folded)))

    @cached_property
    def _folded(self) -> DenseNetwork:
        return DenseNetwork(self._graph, self._like, self._batch_size)

    def _form(self, network: DenseNetwork) -> Form:
        run = torch.inference_mode()(network)
        return tensor_form(run, self._kind, self._backend, network.batch_size, self.smallest_batch)

    def _scorer(self, folded: DenseNetwork, cone: ConeNetwork | None) -> EditScorer:
        dense = DenseScorer(self._form(folded))
        return dense if cone is None else ConeScorer(cone, self._kind, dense, self._like)

    def _require_same_edits(self, scorer: EditScorer, name: str, with_pair: bool = False) -> float:
        """Two opposite corners and the centre; then a pixel, and two, on top of the centre."""
        base = torch.from_numpy(self._image[None]).to(self._like.device)
        height, width, _ = self._image.shape
        centre = height // 2 * width + width // 2
        places = [0, height * width - 1, centre, max(centre - 1, 0)]
        positions = torch.tensor([places], device=base.device)
        colours = (colours_at(base, positions) <= 127).byte() * 255
        first = Edits(base, positions[0] * 0, positions.T, colours.transpose(0, 1))
        second = first.part(slice(3, 4))._replace(bases=first.part(slice(2, 3)).render())
        tests = [first.part(slice(3)), second]
        if with_pair:
            tests.append(second._replace(positions=positions[:, :2], colours=colours[:, :2]))
        criterion = Criterion(positions[0, :1])
        found = torch.cat([scorer.score(edits, criterion) for edits in tests])
        images = torch.cat([edits.render() for edits in tests]).numpy(force=True)
        return self.require_same_scores(found, self._model.logits(images), name)

    def _mixed(self, exact: EditScoring) -> EditScoring | None:
        """None unless rounding leaves the ranking of some probes intact.

        They are made on a synthetic image, so that the choice does not hang on the data's order.
        """
        rng, shape = np.random.default_rng(0), self._image.shape
        arrays = (
            cloudy_image(shape, rng)[None],
            np.zeros(_PROBES, np.int64),
            rng.integers(shape[0] * shape[1], size=(_PROBES, 1)),
            rng.choice(corner_colours(shape[2]), (_PROBES, 1)),
        )
        probes = Edits(*(torch.from_numpy(array).to(self._like.device) for array in arrays))
        logits = exact.scorer.score(probes, Criterion(probes.slots))
        criterion = Criterion(logits[:1].argmax(1).expand(_PROBES))
        graph: Graph = in_bfloat16(self._graph)
        cone = ConeNetwork(graph, self._like, self._batch_size) if exact.name == "cone" else None
        rough = self._scorer(DenseNetwork(graph, self._like, self._batch_size), cone)
        try:
            rounded = criterion.margin(rough.score(probes, criterion))
        except NotImplementedError:  # some call has no bfloat16 form
            return None
        margins = criterion.margin(logits)
        if not (noise := float((rounded - margins).std())) < _MOST_NOISE * margins.std():
            return None
        slots = min(exact.slots, cone.slots if cone else _MOST_SLOTS)
        offsets = torch.zeros(slots, logits.shape[1], device=logits.device)
        scorer = MixedScorer(rough, exact.scorer, _DOUBT_IN_DEVIATIONS * noise, offsets)
        return exact._replace(scorer=scorer, slots=slots, is_rough=True)
