"""Settles, before any attack starts, how attacks reach a model. Its graph is captured once."""

import copy
import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Literal

import torch

from pixelaudit.core.arrays import Pixels, images_within
from pixelaudit.core.errors import InputError, require_choice, require_whole
from pixelaudit.core.filter import Filter
from pixelaudit.core.region import Region
from pixelaudit.core.threat import L0
from pixelaudit.graph.escapes import leaves_pytorch
from pixelaudit.graph.program import UnsupportedError
from pixelaudit.models import Model
from pixelaudit.models.torch_module import TorchBackend
from pixelaudit.oracle.confirmation import Judge, fastest_judge
from pixelaudit.oracle.edits import EditScorer
from pixelaudit.oracle.failures import CircuitBreaker
from pixelaudit.oracle.filtered import FilteredScorer
from pixelaudit.oracle.forms import Form, reference_form
from pixelaudit.oracle.gradients import Gradients, find_gradients
from pixelaudit.oracle.masked import behind_masking, view_judge
from pixelaudit.oracle.probes import probe_pair
from pixelaudit.oracle.scorers import DenseScorer
from pixelaudit.oracle.twin import Twin
from pixelaudit.oracle.white_box import WhiteBox, white_box

if TYPE_CHECKING:
    from pixelaudit.attacks import Attack

Evaluator = Literal["auto", "cone", "dense"]
Precision = Literal["auto", "float32"]

# Pixels in a batch, on a CPU and on a GPU; and in all the images that a pixel attack holds at once.
_DENSE_PIXELS, _GRADIENT_PIXELS, _LANE_PIXELS = (2**16, 2**22), (2**17, 2**23), (2**21, 2**25)
_OUTSIDE_PIXELS = 2**18
_CERTIFYING_LANES = 4  # each image fills batches by itself, and is stored only when its lanes end


@dataclass(frozen=True)
class AccessOptions:
    evaluator: Evaluator = "auto"
    precision: Precision = "auto"
    batch_size: int | None = None
    region: Region | None = None  # all that an attack may change

    def __post_init__(self) -> None:
        require_choice("evaluator", self.evaluator, Evaluator)
        require_choice("precision", self.precision, Precision)
        if self.batch_size is not None:
            require_whole("batch size", self.batch_size)


class Access:
    """The fastest ways to scores, edits and gradients that were seen to agree with the model."""

    @torch.inference_mode(False)  # weights that are folded in that mode would give no gradients
    @torch.no_grad()
    def __init__(
        self, model: Model, image: Pixels, attacks: Sequence["Attack"], options: AccessOptions
    ) -> None:
        self.model, self._image, self._options = model, image, options
        self.breaker, self.region = CircuitBreaker(model, image), options.region
        (self._white_box, skips_decision), why_hidden = self._find_white_box()
        # Searches read this model's scores, or those of a form that was seen to agree with it.
        self._searched = self._white_box if skips_decision else model.bare
        self.has_scores = self._searched.output != "labels"
        backend = self._white_box.backend
        self._backend = backend if isinstance(backend, TorchBackend) else None
        self.device = torch.device("cpu") if self._backend is None else self._backend.like.device
        self._on_gpu = self.device.type == "cuda"
        self.evaluator, self.reasons = "dense", list[str]()
        self.precision = "float32" if self._backend is None else self._backend.precision
        sparse = [attack for attack in attacks if isinstance(attack.threat_model, L0)]
        self._has_lp = len(sparse) < len(attacks)
        self._is_exhaustive = model.masking is None and any(a.certifies for a in attacks)
        size = images_within(
            _GRADIENT_PIXELS[self._on_gpu], image.shape, 8, 2048 if self._on_gpu else 256
        )
        self._lp_batch = options.batch_size or 2 ** int(math.log2(size))
        self._edit_lanes = images_within(
            _LANE_PIXELS[self._on_gpu], image.shape, 1, 1024 if self._on_gpu else 64
        )
        problem = "it gives scores alone" if self.has_scores else "it gives only its answer"
        self.gradients = Gradients(problem=problem)
        self._patches: EditScorer | None = None  # for the pixels of a photo
        # A softmax, a sigmoid or an argmax saturates, so attacks see the scores before it.
        self.unsaturated: Form | None = None
        with self.evaluating():
            twin, why_none = (None, why_hidden) if why_hidden else self._twin()
            if not why_hidden and (self._has_lp or any(a.access == "gradients" for a in sparse)):
                self.gradients = find_gradients(self._white_box, image, twin, self._lp_batch)
            if model.masking is not None:
                self.scorer: EditScorer = self._masked_scorer(twin)
            else:
                self.scorer = self._scorer(twin, why_none, sparse) if sparse else self._reference()
            if twin is not None and twin.is_stripped:
                with suppress(UnsupportedError):  # it differs from the model
                    self.unsaturated = twin.dense_form()
        reference = reference_form(self._searched, self._lp_batch)
        self._scores = self._black_box_scores = self.gradients.exact or reference
        is_converted = self._searched.backend is not backend
        if self.unsaturated is None and (is_converted if twin is None else twin.has_steps):
            self._black_box_scores = reference  # another form may round otherwise
        if skips_decision:
            self.unsaturated = self.unsaturated or self._scores
            self.reasons.append("searches read the scores before its answer")
        # Photos go one at a time, where Winograd's larger weights cost more than they save.
        self._alone = self._scores
        if any(attack.file for attack in attacks) and self.gradients.for_one_image:
            self._alone = self.gradients.for_one_image()
            self._alone.backoff = self._scores.backoff
        for form in (self.unsaturated, self._scores, self._alone, reference, self.gradients.rough):
            if form is not None:
                form.defence = model.defence
        if model.masking is not None:
            self._put_forms_behind_masking()
        elif model.defence is not None:
            self.scorer, self._patches = FilteredScorer(self.scorer, model.defence), None
        self._exhaustive_scorer = self.scorer
        if self._is_exhaustive and (skips_decision or not self._can_stand_in(twin)):
            size = self._reference_batch()
            self._exhaustive_scorer = DenseScorer(reference_form(model.unswayed_by_batches, size))
            self.reasons.append("certificates come from the model as it is")
        if self._patches is not None and any(attack.file for attack in sparse):
            self.reasons.append(
                "a photo's pixel takes the cone of its patch, where that saves work"
            )
        if self._has_lp:
            self.reasons.append(f"Lp attacks go through {self.gradients.route}")
        if is_converted:
            self.reasons.append("it was converted to PyTorch, and onnxruntime confirms")
        elif why_hidden and not sparse:
            self.reasons.append(why_hidden)
        if any(self.form_for(attack) is self.gradients.rough for attack in attacks):
            self.precision = "bfloat16"
        # Alone, an image's scores are the same to the last bit whatever else is in the run. On a
        # CPU that costs a pixel attack little.
        is_batched = self._backend is not None and (self._has_lp or self._on_gpu)
        size = self._scores.backoff.batch_size  # a larger batch would fall out of the cache
        is_batched &= model.masking is None  # an image's views are a batch already
        self._batched_judge = fastest_judge(model, image, size) if is_batched else Judge(model)
        self._sparse_judge = self._batched_judge if self._on_gpu else Judge(model)
        self.clean_judge = self._sparse_judge if sparse else self._batched_judge
        if model.masking is not None and not model.is_random:
            self.clean_judge = view_judge(model, image, remembered=2 * self._edit_lanes + 32)

    @property
    def is_white_box(self) -> bool:
        return self._backend is not None

    def behind(self, stage: Filter, judge: Judge) -> "Access":
        """For searches whose images pass through `stage` first, and which `judge` confirms."""
        access = copy.copy(self)
        access._scores = access._black_box_scores = self._alone.behind(stage)
        if self._black_box_scores is not self._scores:
            access._black_box_scores = self._black_box_scores.behind(stage)
        access.unsaturated = self.unsaturated and self.unsaturated.behind(stage)
        rough = self.gradients.rough
        access.gradients = replace(self.gradients, rough=rough and rough.behind(stage))
        access.scorer = FilteredScorer(self._patches or self.scorer, stage)
        access._sparse_judge = access._batched_judge = judge
        access.region = None  # the stage keeps to it
        return access

    def evaluating(self) -> AbstractContextManager[None]:
        return nullcontext() if self._backend is None else self._backend.evaluating()

    @contextmanager
    def autograd_mode(self, attack: "Attack") -> Iterator[None]:
        """Inference mode is faster. A plain callable may use autograd, so it keeps the user's."""
        if self._backend is None:
            yield
            return
        with torch.inference_mode(attack.access != "gradients"), torch.no_grad():
            yield

    def judge_for(self, attack: "Attack") -> Judge:
        return self._sparse_judge if isinstance(attack.threat_model, L0) else self._batched_judge

    def scorer_for(self, attack: "Attack") -> EditScorer:
        return self._exhaustive_scorer if attack.certifies else self.scorer

    def lanes_for(self, attack: "Attack") -> int:
        """How many searches advance together."""
        if attack.certifies:
            return min(self._edit_lanes, _CERTIFYING_LANES)
        if isinstance(attack.threat_model, L0):
            return self._edit_lanes
        most = self._lp_batch * (1 if self._on_gpu else 2)
        return images_within(4 * _LANE_PIXELS[self._on_gpu], self._image.shape, 1, most)

    def form_for(self, attack: "Attack") -> Form:
        if attack.access != "gradients":
            return self._black_box_scores
        # Only a fixed budget can bear low precision: the rest is decided at the boundary.
        threat = attack.threat_model
        is_rough = threat.limit and not isinstance(threat, L0)
        is_rough = is_rough and not getattr(attack, "needs_float32", False)
        return (self.gradients.rough if is_rough else None) or self._scores

    def _find_white_box(self) -> tuple[WhiteBox, str]:
        """Or else the model itself, and why its layers or scores cannot be reached."""
        try:
            return white_box(self.model.bare, self._image, self._options.evaluator != "dense"), ""
        except UnsupportedError as error:
            return WhiteBox(self.model.bare), str(error)

    def _twin(self) -> tuple[Twin | None, str]:
        """The model's graph, or why there is none."""
        if self._options.evaluator == "dense":
            return None, "as asked"
        try:
            is_rough_allowed = self._options.precision == "auto" and not self._is_exhaustive
            size = self._options.batch_size
            return Twin(self._white_box, self._searched, self._image, size, is_rough_allowed), ""
        except UnsupportedError as error:
            return None, str(error)

    def _scorer(self, twin: Twin | None, reason: str, attacks: Sequence["Attack"]) -> EditScorer:
        scorer: EditScorer = self._reference()
        is_forced = self._options.evaluator == "cone"
        if twin is not None:
            try:
                are_single = [attack.edits_one_pixel and not attack.file for attack in attacks]
                wants_pairs = not all(are_single) or self.model.defence is not None
                scoring = twin.edit_scoring(any(are_single), wants_pairs, is_forced)
                scorer, reason, self.evaluator = scoring.scorer, scoring.reason, scoring.name
                self._edit_lanes = min(self._edit_lanes, scoring.slots)
                self.precision = "bfloat16" if scoring.is_rough else self.precision
                self._patches = None if scoring.is_rough else twin.patch_scorer()
            except UnsupportedError as error:
                reason = str(error)
        if is_forced and self.evaluator != "cone":
            raise InputError(f"the cone evaluator cannot run {self.model.name}: {reason}")
        self.reasons.append(reason)
        return scorer

    def _masked_scorer(self, twin: Twin | None) -> DenseScorer:
        assert self.model.masking is not None
        reason = "behind masking, a pixel changes several others in each view"
        if self._options.evaluator == "cone":
            raise InputError(f"the cone evaluator cannot run {self.model.name}: {reason}")
        self.reasons.append(reason)
        form = reference_form(self._searched, self._reference_batch())
        with suppress(UnsupportedError):  # it differs from the model
            form = form if twin is None or twin.has_steps else twin.dense_form()
        form.defence = self.model.defence
        return DenseScorer(behind_masking(form, self.model))

    def _put_forms_behind_masking(self) -> None:
        masked, rough = partial(behind_masking, model=self.model), self.gradients.rough
        self._scores, self._black_box_scores = masked(self._scores), masked(self._black_box_scores)
        self._alone = self._scores  # the views of one photo are a batch
        self.unsaturated = self.unsaturated and masked(self.unsaturated)
        self.gradients = replace(self.gradients, rough=rough and masked(rough))

    def _can_stand_in(self, twin: Twin | None) -> bool:
        """Whether a clear margin on the graph is one in the model. Steps and saturation tie."""
        model = self.model
        if twin is None or twin.has_steps or model.defence or not model.ignores_its_batch:
            return False
        assert self._backend is not None
        with self.evaluating():
            if leaves_pytorch(
                self._backend.forward, self._backend.to_tensor(probe_pair(self._image)).contiguous()
            ):
                return False
        is_softmax = model.output != "sigmoids" and not model.has_one_output
        return model.output == "logits" or (is_softmax and model.rule.is_argmax)

    def _reference(self) -> DenseScorer:
        return DenseScorer(reference_form(self._searched, self._reference_batch()))

    def _reference_batch(self) -> int:
        is_outside = not isinstance(self._searched.backend, TorchBackend)
        pixels = _OUTSIDE_PIXELS if is_outside else _DENSE_PIXELS[self._on_gpu]
        size = images_within(pixels, self._image.shape, most=4096 if self._on_gpu else 256)
        return self._options.batch_size or size
