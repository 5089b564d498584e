"""The loop that all faint attacks share: looks, claims, verification, and dropping rows."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from pixelaudit.attacks.faint.base import FaintAttack
from pixelaudit.attacks.faint.norms import NORMS
from pixelaudit.attacks.faint.rows import Look, Rows
from pixelaudit.cone.gradients import Aims, Seen
from pixelaudit.core.goal import Goal
from pixelaudit.core.outcome import Example
from pixelaudit.core.streams import stream
from pixelaudit.engine.subjects import Subject
from pixelaudit.engine.verify import Claim, Judge

# The smallest examples lie on the boundary. They must clear it by this share of the clean margin,
# so that another machine's rounding agrees.
_CLEARANCE = 1e-4


class Eye(Protocol):
    """One way to ask the model about a batch of float images."""

    batch_size: int
    device: torch.device

    def __call__(
        self, images: Tensor, aims: Aims, soft: bool, gradient: bool, zoom: Tensor | None = None
    ) -> Seen: ...


@dataclass(eq=False)
class Pursuit:
    """One image and one goal, and what came of it."""

    subject: Subject
    goal: Goal
    example: Example | None = None
    margin: float = math.inf  # the closest that any candidate came
    lead: float = 0  # by how many logits the example is wrong
    queries: int = 0
    gradients: int = 0
    saw_nan: bool = False
    has_responded: bool = False  # a gradient was not zero; without gradients, a score moved
    is_inherited: bool = False  # from a smaller budget
    failure: str = ""  # how the model failed on it

    def start_again(self, failure: str) -> None:
        vars(self).update(vars(Pursuit(self.subject, self.goal, failure=failure)))


class Cohort:
    def __init__(
        self, attack: FaintAttack, pursuits: Sequence[Pursuit], eye: Eye, judge: Judge, seed: int
    ) -> None:
        self._attack, self._pursuits, self._eye, self._judge = attack, pursuits, eye, judge
        self._cap = attack.query_cap(pursuits[0].subject.clean.shape)
        self._is_minimal = attack.threat_model.limit is None
        self._rows = _first_rows(attack, pursuits, eye.device, seed)
        self._rows.allowed = self._rows.each(self._cap)
        self._rows.wake()

    def run(self) -> Iterator[float]:
        """Fills in the pursuits. After each look it yields the share of the work that is done."""
        rows = self._rows
        for look in self._attack.descend(rows):
            if look.last:
                self._verify(rows.awake | True, look.change)
                break
            if not (rows.looks < self._cap).any():
                break
            rows.awake = rows.awake & (rows.looks < rows.allowed)
            self._look(look)
            if look.whole:
                self._note(look)
            if not len(rows.low):
                return
            yield 1 - float((self._cap - rows.looks).sum()) / self._cap / len(self._pursuits)
        for claims in (rows.claim, rows.spare) if self._is_minimal else (rows.claim,):
            self._verify(~rows.is_proven & claims.flatten(1).any(1).view_as(rows.awake), claims)
        self._retire(rows.awake | True)

    def _look(self, look: Look) -> None:
        rows = self._rows
        awake = rows.awake.flatten().nonzero()[:, 0]
        rows.margin, rows.loss = rows.each(math.inf), rows.each(math.inf)
        rows.gradient = torch.zeros_like(rows.low) if look.gradient else rows.each(0)
        images, size = look.change - rows.low, self._eye.batch_size
        for start in range(0, len(awake), size):
            # A slice copies nothing.
            part = slice(start, start + size)
            index = part if len(awake) == len(images) else awake[part]
            aims = Aims(rows.own[index], rows.side[index], rows.rivals[index])
            zoom = None if look.zoom is None else look.zoom[index]
            seen = self._eye(images[index], aims, look.soft, look.gradient, zoom)
            rows.margin.view(-1)[index] = aims.margin(seen.logits)
            rows.loss.view(-1)[index] = seen.loss
            if seen.gradient is not None:
                rows.gradient[index] = seen.gradient
        rows.looks += rows.awake
        rows.gradients += rows.awake & look.gradient
        rows.saw_nan |= rows.margin.isnan()
        rows.margin, rows.loss = (
            values.nan_to_num(math.inf, math.inf, -math.inf) for values in (rows.margin, rows.loss)
        )
        if not self._attack.needs_gradients:
            rows.has_responded |= rows.awake & (rows.margin != rows.clean_margin)
        elif look.gradient and not rows.has_responded.all():
            rows.has_responded |= NORMS["linf"].size(rows.gradient) > 0

    def _note(self, look: Look) -> None:
        rows, margin = self._rows, self._rows.margin
        if look.zoom is not None:
            margin = margin.where(look.zoom[:, :1, None, None] == 1, math.inf)
        rows.closest = rows.closest.minimum(margin)
        fooled = margin < (-rows.clearance if self._is_minimal else 0)
        if not fooled.any():
            return
        if self._attack.stops_at_success:
            self._verify(fooled, look.change)
            self._retire(rows.is_proven)
            return
        rank = margin
        if self._is_minimal:
            # Sizes are negative, so that any example with the wanted lead beats all without.
            size = NORMS[self._attack.threat_model.norm].size(look.change)
            rank = (-1 / size).where(margin < -rows.lead, -1 / margin)
            fooled &= size > 0
        is_better = fooled & (rank < rows.rank)
        rows.rank = rank.where(is_better, rows.rank)
        better = is_better.flatten().nonzero()[:, 0]
        rows.spare[better] = rows.claim[better]
        rows.claim[better] = look.change[better].short()

    def _verify(self, which: Tensor, change: Tensor) -> None:
        rows, chosen = self._rows, which.flatten()
        images = (change[chosen] - rows.low[chosen]).clamp_(0, 255).byte().numpy(force=True)
        pursuits = rows.pursuits[chosen.numpy(force=True)]
        claims = [Claim(p.subject.clean, i, p.goal) for p, i in zip(pursuits, images, strict=True)]
        verdicts = self._judge.verify(claims, self._attack.threat_model)
        for pursuit, (example, margin) in zip(pursuits, verdicts, strict=True):
            pursuit.example, pursuit.lead = example, -margin
            pursuit.saw_nan |= math.isnan(margin)
            pursuit.margin = min(pursuit.margin, margin)
        rows.is_proven[which] = which.new_tensor([v.example is not None for v in verdicts])

    def _retire(self, which: Tensor) -> None:
        rows, chosen = self._rows, which.flatten()
        columns = rows.looks, rows.gradients, rows.closest, rows.saw_nan, rows.has_responded
        facts = torch.cat(columns, 1).flatten(1)[chosen].tolist()
        for pursuit, (looks, gradients, closest, saw_nan, has_responded) in zip(
            rows.pursuits[chosen.numpy(force=True)], facts, strict=True
        ):
            pursuit.queries, pursuit.gradients = int(looks - gradients), int(gradients)
            # Only the verifier can put a margin below zero.
            pursuit.margin = min(pursuit.margin, max(closest, 0))
            pursuit.saw_nan |= bool(saw_nan)
            pursuit.has_responded = bool(has_responded)
        rows.keep((~chosen).nonzero()[:, 0])


def _first_rows(
    attack: FaintAttack, pursuits: Sequence[Pursuit], device: torch.device, seed: int
) -> Rows:
    clean = torch.from_numpy(np.stack([p.subject.clean for p in pursuits])).to(device).float()
    logits = torch.from_numpy(np.stack([p.subject.logits for p in pursuits])).float().to(device)
    aims = Aims.of([pursuit.goal for pursuit in pursuits], logits.shape[1], device)
    rows = Rows(low=-clean, high=255 - clean, **aims._asdict())
    rows.nearest = logits.argsort(dim=1, descending=True, stable=True)[:, 1:]
    rows.pursuits = np.array(pursuits, object)
    rows.streams = np.array(
        [
            stream(seed, p.subject.sample.digest or "", f"{attack.name}/{p.goal.target}")
            for p in pursuits
        ],
        object,
    )
    rows.closest = rows.clean_margin = aims.margin(logits).view(-1, 1, 1, 1)
    # A saturated model's margin is unbounded.
    rows.clearance = _CLEARANCE * rows.clean_margin.clamp_max(100)
    rows.lead = attack.wanted_lead + rows.clearance
    rows.looks, rows.gradients, rows.rank = rows.each(0), rows.each(0), rows.each(math.inf)
    rows.saw_nan, rows.has_responded, rows.is_proven = (rows.each(0).bool() for _ in range(3))
    # The best change that seemed to succeed, and the one before it; zeros until there is one.
    shape = (len(clean), 1, 1, 1) if attack.stops_at_success else clean.shape
    rows.claim, rows.spare = (clean.new_zeros(shape, dtype=torch.int16) for _ in range(2))
    return rows
