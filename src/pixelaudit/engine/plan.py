"""Settles, before any attack starts, how each will reach the model, or why it cannot."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from typing import TYPE_CHECKING

from pixelaudit.attacks import distinct, score_only_names
from pixelaudit.attacks.base import Attack, PixelAttack
from pixelaudit.attacks.faint.base import FaintAttack
from pixelaudit.core.errors import InputError
from pixelaudit.engine.evaluators import Scoring, ScoringOptions, choose_scoring
from pixelaudit.engine.filtered import FilteredEvaluator
from pixelaudit.engine.job import Subject
from pixelaudit.engine.prepare import Setup
from pixelaudit.engine.scheduler import Round, run_rounds
from pixelaudit.engine.subjects import Unattacked
from pixelaudit.engine.verify import Judge
from pixelaudit.models import Model

if TYPE_CHECKING:
    from pixelaudit.engine.sight import Sight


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

    def describe(self) -> tuple[str, str, str]:
        """The evaluator's name, the reason for it, and the lowest precision in use."""
        scoring, sight = self.scoring, self.sight
        name, reasons = "dense", []
        precision = "float32"
        if scoring is not None:
            name, reasons, precision = scoring.name, [scoring.reason], scoring.precision
        if sight is not None:
            faint = [attack for attack in self.attacks if isinstance(attack, FaintAttack)]
            reasons.append(f"faint changes go through {sight.reason}")
            is_rough = any(sight.eye_for(attack) is sight.rough for attack in faint)
            precision = "bfloat16" if is_rough else precision
        return name, "; ".join(reasons), precision

    def rounds(self, subjects: Iterable[Subject | Unattacked], seed: int) -> Iterator[Round]:
        """The pixel searches pull the images in, and the faint attacks follow a block behind."""
        pixel = [attack for attack in self.attacks if isinstance(attack, PixelAttack)]
        faint = [attack for attack in self.attacks if isinstance(attack, FaintAttack)]
        behind: list[Subject | Unattacked] = []
        feed = iter(subjects)

        def remembered() -> Iterator[Subject | Unattacked]:
            for subject in feed:
                behind.extend([subject] if faint else [])
                yield subject

        def catch_up(waiting: Iterator[Subject | Unattacked]) -> Iterator[Round]:
            from pixelaudit.engine.faint_rounds import faint_rounds

            assert self.sight is not None
            while block := list(islice(waiting, self.sight.cohort_size)):
                yield from faint_rounds(self.sight, faint, block, seed)

        if self.scoring is not None:
            for turn in run_rounds(self.model, self.scoring, pixel, remembered(), seed):
                yield turn
                if self.sight is not None and len(behind) >= (size := self.sight.cohort_size):
                    block, behind[:] = behind[:size], behind[size:]
                    yield from catch_up(iter(block))
        if faint:
            yield from catch_up(chain(behind, feed))


def make_plan(
    setup: Setup, attacks: Sequence[Attack], optional: Sequence[Attack], options: ScoringOptions
) -> Plan:
    """Those of the attacks that are `optional` are left out if the model lacks their gradients."""
    model, sight, notes = setup.model, None, []
    if any(isinstance(attack, FaintAttack) or attack.needs_gradients for attack in attacks):
        from pixelaudit.engine.sight import look_into

        sight = look_into(model, setup.first, options)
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
        scoring = choose_scoring(model.bare, setup.first, pixel, options)
        if model.defence is not None:
            scoring = replace(
                scoring, evaluator=FilteredEvaluator(scoring.evaluator, model.defence)
            )
        if sight is not None and sight.exact is not None:
            slopes = partial(sight.exact.slopes, classes=setup.classes.count)
            scoring = replace(scoring, slopes=slopes)
    has_faint = len(pixel) < len(attacks)
    return Plan(model, attacks, scoring, sight if has_faint else None, notes)
