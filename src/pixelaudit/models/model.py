"""A classifier of 8-bit images, whatever is behind it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from pixelaudit.core.arrays import Floats, Pixels, images_within
from pixelaudit.core.backoff import Backoff, users_code
from pixelaudit.core.classes import Classes
from pixelaudit.core.errors import InputError, ModelError
from pixelaudit.core.filter import Filter
from pixelaudit.core.framing import Framing
from pixelaudit.core.lattices import Lattices
from pixelaudit.core.resize import frame
from pixelaudit.core.rule import Rule
from pixelaudit.models.answers import choose_answers, one_hot
from pixelaudit.models.double_masking import DoubleMasking
from pixelaudit.models.outputs import Outputs, choose_output, named_outputs, scores_in
from pixelaudit.models.provenance import Provenance
from pixelaudit.models.scores import OutputKind, logits_of
from pixelaudit.models.views import views_for

_VIEW_PIXELS = 2**18  # in a batch


@dataclass(frozen=True)
class Model:
    """What `load_model` returns. `calibrated` fills in all that was left unsaid."""

    backend: Callable[[Pixels], Any]
    name: str
    framing: Framing = field(default_factory=Framing)
    classes: Classes | None = None
    output: OutputKind | None = None
    output_name: str | None = None  # which of its outputs holds the scores
    rule: Rule = field(default_factory=Rule)
    doubt: str = ""  # why the highest score may not be its answer
    provenance: Provenance = field(default_factory=Provenance)
    code: Mapping[str, str] = field(default_factory=dict)  # digests of the files that built it
    defence: Filter | None = None  # in front of the backend
    masking: Lattices | None = None  # in front of that. `raw` and `outputs` are without it
    smallest_batch: int = 1
    has_one_output: bool = False
    has_coarse_scores: bool = False  # rounded, or in half precision
    is_random: bool = False
    ignores_its_batch: bool = False  # as seen in scores that are fine enough to show it
    asks_alone: bool = False  # each image gets a call of its own
    returns_nan: bool = False  # for some plain images, though not the first
    seconds: float = field(default=0, compare=False)  # for an image, as calibration timed it
    wanted_device: str = "auto"
    backoff: Backoff = field(default_factory=Backoff, repr=False, compare=False)

    @property
    def settings(self) -> dict[str, Any]:
        return self.provenance.settings()

    def raw(self, images: Pixels) -> Floats:
        """The model's own outputs for uint8 (N, H, W, C) images, a row for each.

        If it gives only its answer, that is a one-hot row.
        """
        images = images if self.defence is None else self.defence(images)
        parts = np.split(images, len(images)) if self.asks_alone else [images]
        return np.concatenate([self._scores(part) for part in parts])

    def _scores(self, images: Pixels) -> Floats:
        count = max(len(images), self.smallest_batch)
        outputs, name = self._outputs(images), self.output_name
        if self.output == "labels":
            name = choose_answers(outputs, count) if name is None else name
            rows = one_hot(outputs, name, count, self.classes)[: len(images)]
        else:
            name = choose_output(outputs, count, self.classes) if name is None else name
            rows = scores_in(outputs, name, count)[: len(images)]
        width = max(rows.shape[1], 2)
        if self.output is not None and self.classes and width != self.classes.count:
            raise ModelError(f"it gave {width} scores for each image, and not {self.classes.count}")
        return rows

    def outputs(self, images: Pixels) -> Outputs:
        """All that the model returns for a batch, by name."""
        return self._outputs(images if self.defence is None else self.defence(images))

    def _outputs(self, images: Pixels) -> Outputs:
        def call(part: slice) -> Outputs:
            count = len(images[part])
            # Always a copy: the model may write into it.
            batch = np.repeat(images[part], self.smallest_batch if count == 1 else 1, axis=0)
            with users_code():
                found = named_outputs(self.backend(batch))
                outputs = {name: _as_array(output) for name, output in found.items()}
            if count == len(images):
                return outputs
            return {
                name: o.reshape(len(batch), -1)[:count] for name, o in outputs.items() if o.ndim
            }

        first, *rest = self.backoff.map(call, len(images))
        if not rest:
            return first
        return {name: np.concatenate([part[name] for part in (first, *rest)]) for name in first}

    def logits(self, images: Pixels) -> Floats:
        if self.masking is None:
            return self.as_logits(self.raw(images))
        return np.stack([self.decide(self.view_logits(image, self.masking)) for image in images])

    def view_logits(self, image: Pixels, lattices: Lattices) -> Floats:
        """A row for each view of one image."""
        masker = views_for(image.shape[0], image.shape[1], lattices, torch.device("cpu"))
        pixels, step = torch.tensor(image[None].copy()), images_within(_VIEW_PIXELS, image.shape)
        parts = (slice(start, start + step) for start in range(0, lattices.views, step))
        ask = self.unswayed_by_batches.raw
        raw = [ask(masker(pixels.float(), part)[0].byte().numpy()) for part in parts]
        return self.as_logits(np.concatenate(raw))

    def decide(self, view_logits: Floats) -> Floats:
        """The logits of a model behind masking, from those of an image's views."""
        assert self.masking is not None
        scores = DoubleMasking(self.masking, self.rule)(torch.from_numpy(view_logits)[None])
        return np.asarray(scores[0])

    @property
    def unswayed_by_batches(self) -> "Model":
        """It is asked about each image alone, unless its scores show that batches do not matter."""
        return self if self.ignores_its_batch else replace(self, asks_alone=True)

    def classify(self, images: Sequence[Pixels]) -> Floats:
        """Logits for images of any size, which are framed first."""
        framed = np.stack([frame(image, self.framing) for image in images])
        return self._ready_for(framed[0]).logits(framed)

    def classify_views(self, images: Sequence[Pixels], lattices: Lattices) -> Floats:
        """The same, less any threshold: (N, views, classes)."""
        framed = [frame(image, self.framing) for image in images]
        model = self._ready_for(framed[0])
        model.require_one_class("masking")
        if model.masking or model.is_random or model.asks_alone:
            raise InputError(
                "masked views can be compared only for a model that is not random, does not depend "
                f"on its batch and has no masking of its own, unlike {self.name}"
            )
        return model.rule.shifted(np.stack([model.view_logits(i, lattices) for i in framed]))

    def _ready_for(self, image: Pixels) -> "Model":
        return self.calibrated(image) if self.output is None else self

    @property
    def bare(self) -> "Model":
        """Without its defences."""
        return replace(self, defence=None, masking=None)

    @property
    def for_inputs(self) -> "Model":
        """For images that it has framed before, and must not resize a second time."""
        return replace(self, framing=self.framing.for_inputs)

    def require_one_class(self, job: str) -> None:
        if not self.rule.gives_one_class:
            kind = "several labels" if self.rule.is_multi_label else f"its top {self.rule.top_k}"
            raise InputError(
                f"{job} needs a model that answers one class, and {self.name} gives {kind}"
            )

    def as_logits(self, raw: Floats) -> Floats:
        return logits_of(raw, self.output or "logits")

    def calibrated(self, image: Pixels) -> "Model":
        """Try the model on an image of the size it will get, and learn what it returns."""
        from pixelaudit.models.calibration import calibrate

        framing = replace(self.framing, size=image.shape[:2], channels=image.shape[2])
        return calibrate(replace(self, framing=framing), image, image.shape[2])


def _as_array(output: Any) -> NDArray[Any]:
    """A callable may hand back a tensor that is on a GPU, or holds a gradient."""
    return np.asarray(output.numpy(force=True) if hasattr(output, "detach") else output)
