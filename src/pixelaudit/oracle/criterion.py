"""What counts as fooling a model, and how far an image is from it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from pixelaudit.oracle.search import Search

TIE = 1e-30  # by how much a tie is won
_OUT_OF_REACH = 1e30
# The gaps to the k classes that must pass the label blend over this share of the clean margin.
_BLEND, _LEAST_BLEND = 0.04, 0.01


@dataclass(frozen=True)
class Criterion:
    """Make the model answer anything but each image's label, or else answer its target.

    Logits are (N, classes), or (N, candidates, classes).
    """

    per_image: ClassVar[tuple[str, ...]] = ("classes",)

    classes: Tensor  # (N,): each image's label, or its target
    is_targeted: bool = False
    confidence: float = 0  # by how many logits the answer must be wrong
    offsets: Tensor | None = None  # the model's thresholds, as logits to subtract

    def __getitem__(self, rows: Tensor | slice) -> Self:
        return replace(self, **{name: getattr(self, name)[rows] for name in self.per_image})

    def __setitem__(self, rows: Tensor, other: Self) -> None:
        for name in self.per_image:
            getattr(self, name)[rows] = getattr(other, name)

    def margin(self, logits: Tensor) -> Tensor:
        """How many logits short each is. It is below zero exactly where the criterion is met."""
        margin = self._margin(self._shifted(logits))
        return margin + self.confidence if self.confidence else margin

    def log_odds(self, logits: Tensor, rivals: Tensor | None = None) -> Tensor:
        """Cross-entropy in a form that never saturates, lower being nearer to success.

        With `rivals` (N,), only that one wrong class counts.
        """
        odds = self._log_odds(self._shifted(logits), rivals)
        return odds + self.confidence if self.confidence else odds

    def nearest_rivals(self, logits: Tensor) -> Tensor:
        """(N, rivals): the wrong classes, nearest first. It is for untargeted attacks."""
        others = self._shifted(logits).scatter(1, self.classes[:, None], -math.inf)
        return others.argsort(dim=1, descending=True, stable=True)[:, :-1]

    def _shifted(self, logits: Tensor) -> Tensor:
        return logits if self.offsets is None else logits - self.offsets

    def _margin(self, logits: Tensor) -> Tensor:
        """The model's answer is the first of its highest scores, so a tie may meet it too."""
        own = _repeated(self.classes, logits)
        rival, place = logits.scatter(-1, own, -math.inf).max(-1)
        ahead = logits.gather(-1, own)[..., 0] - rival
        is_met = (own[..., 0] < place) == self.is_targeted
        return (-ahead if self.is_targeted else ahead) - TIE * (is_met & (ahead == 0))

    def _log_odds(self, logits: Tensor, rivals: Tensor | None) -> Tensor:
        own = _repeated(self.classes, logits)
        behind = logits - logits.gather(-1, own)
        if rivals is not None:
            return -behind.gather(-1, _repeated(rivals, logits))[..., 0]
        odds = torch.logsumexp(behind.scatter(-1, own, -math.inf), -1)
        return odds if self.is_targeted else -odds


@dataclass(frozen=True, kw_only=True)
class TopK(Criterion):
    """Push each image's label out of the first `k` classes. A target must also come first."""

    per_image: ClassVar[tuple[str, ...]] = ("classes", "labels", "blend")

    labels: Tensor
    blend: Tensor  # in logits
    k: int

    def nearest_rivals(self, logits: Tensor) -> Tensor:
        """Each is to pass the label along with the k - 1 nearest."""
        return super().nearest_rivals(logits)[:, self.k - 1 :]

    def _margin(self, logits: Tensor) -> Tensor:
        last = self._gaps(logits).topk(self.k, largest=False).values[..., -1]
        return last.maximum(super()._margin(logits)) if self.is_targeted else last

    def _log_odds(self, logits: Tensor, rivals: Tensor | None) -> Tensor:
        """A soft maximum of k gaps. A hard one would raise one class at the others' cost."""
        gaps = self._gaps(logits)
        order = gaps.detach()
        if rivals is not None:
            order = order.scatter(-1, _repeated(rivals, logits), -math.inf)
        gaps = gaps.gather(-1, order.topk(self.k, largest=False).indices)
        if self.is_targeted:
            gaps = torch.cat([gaps, super()._margin(logits)[..., None]], -1)
        blend = _repeated(self.blend, gaps)
        return blend[..., 0] * (torch.logsumexp(gaps / blend, -1) - math.log(gaps.shape[-1]))

    def _gaps(self, logits: Tensor) -> Tensor:
        """How far the label is ahead of each other class. Of two that tie, the first is ahead."""
        own = _repeated(self.labels, logits)
        gaps = logits.gather(-1, own) - logits
        is_before = torch.arange(logits.shape[-1], device=logits.device) < own
        return (gaps - TIE * (is_before & (gaps == 0))).scatter(-1, own, math.inf)


@dataclass(frozen=True, kw_only=True)
class MultiLabel(Criterion):
    """Take any of an image's labels across its threshold, or else the target."""

    per_image: ClassVar[tuple[str, ...]] = ("classes", "signs")

    signs: Tensor  # (N, labels): see `Rule.signs`

    def nearest_rivals(self, logits: Tensor) -> Tensor:
        """Only the nearest, since the others have searches of their own."""
        return self._gaps(self._shifted(logits)).argmin(1, keepdim=True)

    def _margin(self, logits: Tensor) -> Tensor:
        return self._log_odds(logits, None) if self.is_targeted else self._gaps(logits).amin(-1)

    def _log_odds(self, logits: Tensor, rivals: Tensor | None) -> Tensor:
        chosen = self.classes if self.is_targeted else rivals
        if chosen is None:
            return -torch.logsumexp(-self._gaps(logits), -1)
        return self._gaps(logits).gather(-1, _repeated(chosen, logits))[..., 0]

    def _gaps(self, logits: Tensor) -> Tensor:
        signs = self.signs.view(len(self.signs), *[1] * (logits.ndim - 2), -1)
        return (-signs * logits).where(signs != 0, _OUT_OF_REACH)


def _repeated(values: Tensor, logits: Tensor) -> Tensor:
    """One for each image, repeated for each of its candidates."""
    return values.view(-1, *[1] * (logits.ndim - 1)).expand(*logits.shape[:-1], 1)


def criterion_for(searches: Sequence[Search], confidence: float, device: torch.device) -> Criterion:
    """With a row for each of these searches, which are all targeted or all untargeted."""
    rule, samples = searches[0].subject.rule, [search.subject.sample for search in searches]
    offsets = None if rule.offsets is None else torch.from_numpy(rule.offsets).to(device)
    classes = torch.tensor([search.aim for search in searches], device=device)
    common = classes, searches[0].target is not None, confidence, offsets
    if rule.is_multi_label:
        signs = np.stack([rule.signs(sample) for sample in samples])
        for own, search in zip(signs, searches, strict=True):
            if search.focus is not None:
                own[np.arange(len(own)) != search.focus] = 0
        return MultiLabel(*common, signs=torch.from_numpy(signs).to(device))
    if rule.top_k > 1:
        labels = classes.new_tensor([sample.label for sample in samples])
        clean = torch.from_numpy(np.stack([s.subject.logits for s in searches])).to(device)
        criterion = TopK(*common, labels=labels, blend=clean[:, 0], k=rule.top_k)
        return replace(criterion, blend=(_BLEND * criterion.margin(clean)).clamp_min(_LEAST_BLEND))
    return Criterion(*common)
