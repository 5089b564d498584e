"""Access to a model behind masking: its scores and gradients, and its clean images' views."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
from torch import Tensor

from pixelaudit.core.arrays import Floats, Pixels
from pixelaudit.core.errors import ModelError
from pixelaudit.core.logits import TOLERANCE, clearance, disagreement
from pixelaudit.models import Model
from pixelaudit.models.double_masking import DoubleMasking
from pixelaudit.models.views import views_for
from pixelaudit.oracle.confirmation import Judge
from pixelaudit.oracle.forms import Form
from pixelaudit.oracle.probes import probe_pair


def behind_masking(form: Form, model: Model) -> Form:
    """`form` is of the model without its masking. The result is exact, but for the rounding."""
    assert model.masking is not None
    lattices, decision = model.masking, DoubleMasking(model.masking, model.rule)

    def forward(images: Tensor) -> Tensor:
        views = views_for(images.shape[1], images.shape[2], lattices, images.device)(images.float())
        logits = form(views.flatten(0, 1)).reshape(*views.shape[:2], -1)
        scores: Tensor = decision.to(logits.device)(logits)
        return scores

    return Form(forward, max(form.backoff.batch_size // lattices.views, 1), form.is_users)


@dataclass(frozen=True, kw_only=True)
class ViewJudge(Judge):
    """It remembers the views of the latest images, so that a certificate costs no further pass."""

    views_of: Callable[[Pixels], Floats]

    def _alone(self, image: Pixels) -> Floats:
        views = self.views_of(image)
        logits = self.model.decide(views)
        second, first = np.sort(self.model.rule.shifted(logits))[-2:]
        return logits if first - second > clearance(views).max() else super()._alone(image)


def view_judge(model: Model, image: Pixels, remembered: int) -> ViewJudge:
    """For a model that is not random, and images of this one's shape."""
    assert model.masking is not None
    lattices, asked = model.masking, model
    if model.ignores_its_batch and hasattr(model.backend, "channels_last"):
        faster, probes = replace(model, backend=model.backend.channels_last), probe_pair(image)
        with suppress(ModelError):
            if disagreement(faster.bare.logits(probes), model.bare.logits(probes)) <= TOLERANCE:
                asked = faster

    @lru_cache(maxsize=remembered)
    def views_of(content: bytes) -> Floats:
        return asked.view_logits(np.frombuffer(content, np.uint8).reshape(image.shape), lattices)

    return ViewJudge(model, views_of=lambda pixels: views_of(pixels.tobytes()))
