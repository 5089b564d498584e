"""The defence and the detector with a guarantee. Both mask interleaved lattices of positions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol, Self

import numpy as np
from pydantic import Field, model_validator

from pixelaudit.core.arrays import Flags, Floats, Pixels, to_bytes
from pixelaudit.core.errors import InputError, require_whole
from pixelaudit.core.lattices import Lattices
from pixelaudit.core.logits import clearance, confidence_margin
from pixelaudit.defences.detectors import Detector, Images
from pixelaudit.defences.filters import Defence

_LATTICES_FOR_ONE = 8
_MOST_VIEWS, _MOST_SETS = 1000, 20_000


class Masking(Defence):
    """Shows the model a view for each way to mask twice `pixels` of the `lattices`.

    More lattices mask less of the image in each view, and take more forward passes.
    """

    name: ClassVar[str] = "masking"

    pixels: int = Field(default=1, ge=1, le=7)
    lattices: int | None = Field(default=None, le=64)

    @model_validator(mode="after")
    def _is_affordable(self) -> Self:
        total, masked = self.layout.total, 2 * self.pixels
        if total <= masked:
            raise ValueError(f"each view masks {masked} lattices, so there must be more than that")
        if self.layout.views > _MOST_VIEWS or math.comb(total, self.pixels) > _MOST_SETS:
            raise ValueError(
                f"{total} lattices are too many, with {self.layout.views:,} views of each image"
            )
        return self

    @property
    def layout(self) -> Lattices:
        usual = _LATTICES_FOR_ONE if self.pixels == 1 else 2 * self.pixels + 2
        # Single masks are few, and spare clean images that only two masks together would turn.
        masked = (1, 2) if self.pixels == 1 else (2 * self.pixels,)
        return Lattices(usual if self.lattices is None else self.lattices, masked)

    def _spelt_out(self) -> dict[str, Any]:
        return {"pixels": self.pixels, "lattices": self.layout.total}

    def _filter(self, images: Pixels) -> Pixels:
        raise InputError(
            "masking combines a model's answers, and gives no image: use pa.defended(model, ...)"
        )


class MaskableClassifier(Protocol):
    def classify_views(self, images: Sequence[Pixels], lattices: Lattices) -> Floats:
        """Logits (N, views, classes), less any threshold."""
        ...


@dataclass(frozen=True, kw_only=True)
class MaskDisagreement(Detector):
    """By how many logits some masked view falls short of clearly giving the image's own answer.

    Each view masks `pixels` lattices, so one of them is blind to any attack on that many pixels.
    """

    name: ClassVar[str] = "mask-disagreement"

    model: MaskableClassifier = field(repr=False)
    pixels: int = 1
    lattices: int | None = None
    threshold: float | None = 0

    def certifies(self, images: Images) -> Flags:
        """For each clean image: whether every change within `pixels` to its answer is flagged."""
        return self.certifies_scores(self.score(images))

    def certifies_scores(self, scores: Floats) -> Flags:
        return scores < -abs(self.threshold or 0)

    def _score(self, images: Sequence[Any]) -> Floats:
        pixels = require_whole("pixels", self.pixels)
        usual = _LATTICES_FOR_ONE if pixels == 1 else pixels + 2
        layout = Lattices(require_whole("lattices", self.lattices or usual, pixels + 1), (pixels,))
        if layout.views > _MOST_VIEWS:
            raise InputError(f"{self.name} would take {layout.views:,} views: give fewer lattices")
        logits = self.model.classify_views(list(map(to_bytes, images)), layout)
        margins = np.stack([confidence_margin(own, int(own[0].argmax())) for own in logits])
        shortfalls: Floats = np.nan_to_num(clearance(logits) - margins, nan=np.inf).max(1)
        return shortfalls
