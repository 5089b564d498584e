"""Settles, before any attack starts, how each will reach the model, or why it cannot."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING

from pixelaudit.attacks import distinct, score_only_names
from pixelaudit.attacks.base import Attack, PixelAttack
from pixelaudit.attacks.faint.base import FaintAttack
from pixelaudit.core.arrays import Pixels
from pixelaudit.core.errors import InputError
from pixelaudit.engine.evaluators import Scoring, ScoringOptions, choose_scoring
from pixelaudit.engine.filtered import FilteredEvaluator
from pixelaudit.engine.verify import Judge
from pixelaudit.models import Model

if TYPE_CHECKING:
    from pixelaudit.engine.sight import Sight

_SMALLEST_SHARD = 16


@dataclass(frozen=True)
class Brief:
    """All that a worker is told. `optional` attacks are left out if the model lacks gradients."""

    model: Model  # calibrated
    first: Pixels  # an image as the model gets it
    attacks: Sequence[Attack]
    optional: Sequence[Attack] = ()
    options: ScoringOptions = field(default_factory=ScoringOptions)
    seed: int = 0


@dataclass(frozen=True)
class Outline:
    """What a worker made of its brief."""

    attacks: list[Attack]
    evaluator: str
    reason: str
    precision: str  # the lowest in use
    notes: list[str]
    shard_size: int


@dataclass(frozen=True)
class Plan:
    model: Model
    attacks: list[Attack]
    scoring: Scoring | None  # for the pixel attacks
    sight: "Sight | None"  # for the faint ones
    notes: list[str]

    @property
    def clean_judge(self) -> Judge:
        if self.scoring is not None:
            return Judge(self.model, self.scoring.clean_batch_size, self.model.logits)
        assert self.sight is not None
        return self.sight.judge

    def outline(self) -> Outline:
        scoring, sight = self.scoring, self.sight
        name, reasons, precision, shard_size = "dense", [], "float32", _SMALLEST_SHARD
        if scoring is not None:
            name, reasons, precision = scoring.name, [scoring.reason], scoring.precision
            slots = scoring.evaluator.slots
            shard_size = max(shard_size, slots // 4, min(scoring.clean_batch_size, slots))
        if sight is not None:
            faint = [attack for attack in self.attacks if isinstance(attack, FaintAttack)]
            reasons.append(f"faint changes go through {sight.reason}")
            is_rough = any(sight.eye_for(attack) is sight.rough for attack in faint)
            precision, shard_size = "bfloat16" if is_rough else precision, sight.cohort_size
        return Outline(self.attacks, name, "; ".join(reasons), precision, self.notes, shard_size)


def make_plan(brief: Brief) -> Plan:
    model, attacks, optional, options = brief.model, brief.attacks, brief.optional, brief.options
    sight, notes = None, []
    assert model.classes is not None
    if any(isinstance(attack, FaintAttack) or attack.needs_gradients for attack in attacks):
        from pixelaudit.engine.sight import look_into

        sight = look_into(model, brief.first, options)
        notes += sight.notes
        unable = [attack for attack in attacks if attack.needs_gradients and sight.problem]
        for attack in unable:
            # A pixel search only takes hints from gradients, and loses little if they are zero.
            if attack not in optional and (isinstance(attack, FaintAttack) or not sight.exact):
                raise InputError(
                    f"{attack.name} needs gradients, and {model.name} has none to use: "
                    f"{sight.problem}. These read scores only: {', '.join(score_only_names())}"
                )
        if unable:
            notes.append(
                f"No gradient attack can search this model: {sight.problem}. "
                "That is not robustness; square tests L-inf from scores alone."
            )
        attacks = [attack for attack in attacks if attack not in unable or attack not in optional]

    if model.defence is not None and (limit := model.defence.hides_below) is not None:
        # Bright pixels are what such a defence removes, so a fair search also tries dim ones.
        bright = [a for a in attacks if isinstance(a, PixelAttack) and a.hide_below is None]
        dim = [attack.model_copy(update={"hide_below": float(limit)}) for attack in bright]
        attacks = [*attacks, *dim]
    attacks = distinct(attacks)

    scoring = None
    if pixel := [attack for attack in attacks if isinstance(attack, PixelAttack)]:
        scoring = choose_scoring(model.bare, brief.first, pixel, options)
        if model.defence is not None:
            scoring = replace(
                scoring, evaluator=FilteredEvaluator(scoring.evaluator, model.defence)
            )
        if sight is not None and sight.exact is not None:
            slopes = partial(sight.exact.slopes, classes=model.classes.count)
            scoring = replace(scoring, slopes=slopes)
    has_faint = len(pixel) < len(attacks)
    return Plan(model, attacks, scoring, sight if has_faint else None, notes)
