"""A classifier of 8-bit images, whatever is behind it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pixelaudit.core.arrays import Floats, Pixels
from pixelaudit.core.backoff import Backoff, users_code
from pixelaudit.core.classes import Classes
from pixelaudit.core.errors import InputError, ModelError
from pixelaudit.core.filter import Filter
from pixelaudit.core.framing import Framing
from pixelaudit.core.resize import frame
from pixelaudit.core.rule import Rule
from pixelaudit.models.answers import choose_answers, one_hot
from pixelaudit.models.outputs import Outputs, choose_output, named_outputs, scores_in
from pixelaudit.models.provenance import Provenance
from pixelaudit.models.scores import OutputKind, logits_of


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
        return self.as_logits(self.raw(images))

    def classify(self, images: Sequence[Pixels]) -> Floats:
        """Logits for images of any size, which are framed first."""
        framed = np.stack([frame(image, self.framing) for image in images])
        return (self.calibrated(framed[0]) if self.output is None else self).logits(framed)

    @property
    def bare(self) -> "Model":
        """Without its defence."""
        return replace(self, defence=None)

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
