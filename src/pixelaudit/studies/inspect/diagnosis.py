"""From the symptoms of a set to findings, each with its evidence and the likely fix."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any

from pixelaudit.core.spaces import Space
from pixelaudit.core.threat import ThreatModel, threat_model
from pixelaudit.studies.inspect.symptoms import Symptoms

_NAMED = 5
_ROUNDS_INTO_RANGE = 0.5
_SOME, _MUCH = 0.05, 0.25  # shares of an image's values
_NEARLY_ALL = 0.95
_FAR_OFF = 60  # half of the smaller slip, 127.5


@dataclass(frozen=True)
class Finding:
    code: str
    message: str
    fix: str
    images: int  # how many show it
    of: int
    examples: list[str]  # the names of the first few
    evidence: dict[str, Any]


class Diagnosis:
    def __init__(self, found: Sequence[Symptoms], threat: ThreatModel | None, space: Space) -> None:
        self._all, self._threat, self._space = found, threat, space
        # Tools hand back the clean image where they fail, or where the model was wrong anyway.
        self._changed = [one for one in found if one.pixels]

    def findings(self) -> list[Finding]:
        rules = (
            self._unchanged, self._channel_order, self._clip_range, self._epsilon_unit, self._ruins,
            self._out_of_range, self._over_budget, self._lost_on_rounding,
        )  # fmt: skip
        return [finding for rule in rules for finding in rule()]

    def _finding(
        self, code: str, shown_by: Sequence[Symptoms], message: str, fix: str, **evidence: Any
    ) -> Finding:
        count, names = len(shown_by), [one.name for one in shown_by[:_NAMED]]
        message = f"In {count:,} of {len(self._all):,} images, {message}."
        return Finding(code, message, fix, count, len(self._all), names, evidence)

    def _widely(self, shows: Callable[[Symptoms], Any], share: float) -> list[Symptoms]:
        """The changed images that show something, if at least that share of them does."""
        some = [one for one in self._changed if shows(one)]
        return some if len(some) >= share * len(self._changed) else []

    def _unchanged(self) -> Iterator[Finding]:
        same = [one for one in self._all if not (one.pixels or one.is_swapped or one.has_nan)]
        if len(same) >= _NEARLY_ALL * len(self._all):
            yield self._finding(
                "unchanged",
                same,
                "nothing was changed",
                "Check that the attack's result was saved, and not its input. An attack also "
                "returns its input if its gradient is zero, its clip range is wrong, or its eps "
                "is under one grey level and the result was saved in 8 bits.",
            )

    def _channel_order(self) -> Iterator[Finding]:
        # Grey photographs cannot show it.
        swapped = [one for one in self._all if one.is_swapped]
        # A swap is undone before the pixels are counted, and may have been the only change.
        if swapped and len(swapped) >= 0.1 * len(self._changed):
            yield self._finding(
                "channel-order",
                swapped,
                "red and blue have changed places",
                "Turn BGR back into RGB before saving; OpenCV and Caffe preprocessing use BGR.",
            )

    def _clip_range(self) -> Iterator[Finding]:
        clipped = [one for one in self._changed if one.one_way_share > _SOME]
        # An attack's large squares can cover the darkest part of an image, but not up to the same
        # level in several.
        levels = [max(one.rising, one.falling, key=lambda s: s.share).level for one in clipped]
        usual = median(levels or [0])
        alike = sum(abs(level - usual) < 5 for level in levels)
        is_plain = self._widely(lambda one: one.one_way_share > _MUCH, 1 / 3)
        if not is_plain and alike < max(3, len(self._changed) / 3):
            return
        rising = [one.rising.level for one in clipped if one.rising.share > 0.02]
        falling = [one.falling.level for one in clipped if one.falling.share > 0.02]
        below, above = (median(v) if len(v) > len(clipped) / 3 else None for v in (rising, falling))
        parts = [f"up to level {below:.0f} went up"] if below is not None else []
        parts += [f"from level {above:.0f} on went down"] if above is not None else []
        yield self._finding(
            "clip-range",
            clipped,
            f"nearly every value {', and every value '.join(parts) or 'went one way'}, "
            "where a gradient would move half of them each way",
            "The attack clipped to a range that is not the images', often 0..1 on preprocessed "
            "values. Attack images in 0..1, and put the preprocessing inside the model.",
            rising_below=below,
            falling_above=above,
        )

    def _epsilon_unit(self) -> Iterator[Finding]:
        if not self._changed or self._threat is None or self._threat.norm == "pixels":
            return
        norm, eps = self._threat.norm, (self._threat.limit or 0) * 255

        def is_off(one: Symptoms) -> bool:
            ratio = getattr(one, norm) / eps
            # Such an eps is usually larger than the range, which then limits the change.
            fills_range = one.l2 > 40 * math.sqrt(one.values) and ratio > 6
            # Clipping alone explains a large change.
            is_clipped = one.one_way_share > _SOME and one.ruin != "noise"
            if one.is_dense and not is_clipped and (ratio > _FAR_OFF or fills_range):
                return True
            is_in_own_unit = math.isclose(ratio, max(self._space.unit) / 255, rel_tol=0.03)
            return bool(ratio < 1 / _FAR_OFF or (is_in_own_unit and ratio < 0.9))

        if off := self._widely(is_off, 0.5):
            ratio = median(getattr(one, norm) for one in off) / eps
            how = f"{ratio:.3g} times larger" if ratio > 1 else f"{1 / ratio:.3g} times smaller"
            yield self._finding(
                "epsilon-unit",
                off,
                f"the perturbation is {how} than {self._threat}",
                "Give the attack its eps in the unit of the values that it gets: 8 grey levels "
                "are 8/255 on 0..1, 8/127.5 on -1..1, and 8 on 0..255 or in Caffe's space.",
                ratio=ratio,
            )

    def _ruins(self) -> Iterator[Finding]:
        lesson = (
            "Any model gets such an image wrong, so leave it out of success and transfer rates."
        )
        for code, message, fix in (
            ("blank", "the contrast is gone", f"Check the attack's clip range. {lesson}"),
            ("noise", "noise drowns the picture", f"Check the unit of eps. {lesson}"),
            ("unrelated", "the two show different pictures", "Put both sets in the same order."),
        ):
            ruined = [one for one in self._changed if one.ruin == code]
            if code == "noise" and self._threat and self._threat.norm == "pixels":  # a patch
                ruined = [one for one in ruined if one.pixels > (self._threat.limit or 0)]
            if len(ruined) > (len(self._changed) / 3 if code == "unrelated" else 0):
                rms = median(one.l2 / math.sqrt(one.values) for one in ruined)
                message += f": the typical value moved by {rms:.0f} levels"
                yield self._finding(code, ruined, message, fix, rms_change=rms)

    def _out_of_range(self) -> Iterator[Finding]:
        if wrapped := [one for one in self._all if one.is_wrapped]:
            yield self._finding(
                "out-of-range",
                wrapped,
                "values went past black or white, and came back at the other end",
                "Clip to 0..255 before converting to 8 bits.",
                wrapped=True,
            )
        outside = [
            one
            for one in self._all
            if one.has_nan or max(-one.lowest, one.highest - 255) > _ROUNDS_INTO_RANGE
        ]
        if outside:
            low, high = min(one.lowest for one in outside), max(one.highest for one in outside)
            has_nan = any(one.has_nan for one in outside)
            yield self._finding(
                "out-of-range",
                outside,
                f"values are no pixels: in grey levels they run from {low:.1f} to {high:.1f}"
                + (", and some are NaN or infinite" if has_nan else ""),
                "Clip each channel to its own black and white at every step of the attack.",
                lowest=low,
                highest=high,
                has_nan=has_nan,
            )

    def _over_budget(self) -> Iterator[Finding]:
        if self._threat is None:
            return
        norm, scale = self._threat.norm, 1 if self._threat.norm == "pixels" else 255
        limit = (self._threat.limit or 0) * scale

        def allowed(one: Symptoms) -> float:
            """A sound float example may grow a little when it is saved in 8 bits."""
            if norm == "l2":
                rounding = one.values / 8 if one.is_whole else 0
                return math.sqrt(limit**2 + rounding) * 1.005 + one.dust * math.sqrt(one.values) / 2
            return (max(limit, round(limit)) if one.is_whole else limit) + 0.02 + one.dust

        if over := [one for one in self._changed if getattr(one, norm) > allowed(one)]:
            largest = max(getattr(one, norm) for one in over) / scale
            yield self._finding(
                "over-budget",
                over,
                f"the perturbation is past {self._threat}, "
                f"and reaches {threat_model(norm, largest)}",
                "Project onto the eps-ball after the last step, round and do not truncate, and "
                "save as PNG: JPEG and resizing add changes of their own.",
                largest=largest,
            )

    def _lost_on_rounding(self) -> Iterator[Finding]:
        if lost := self._widely(lambda one: one.is_lost, 0.5):
            left = median(one.survives_rounding for one in lost)
            yield self._finding(
                "lost-on-rounding",
                lost,
                f"the perturbation is mostly under half a grey level, "
                f"and 8 bits keep {left:.0%} of it",
                "Round the examples to 8 bits and ask the model again: only those count.",
                survives=left,
            )
