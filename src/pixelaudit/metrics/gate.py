"""A floor for robust accuracy, which a build can be failed on."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import cast

import numpy as np

from pixelaudit.core.classes import Classes
from pixelaudit.core.errors import InputError
from pixelaudit.core.outcome import Status
from pixelaudit.core.threat import Norm, ThreatModel, threat_model, threat_model_for_eps
from pixelaudit.metrics.accuracy import (
    Target,
    change_in_words,
    is_among,
    reaches,
    target_name,
    target_of,
)
from pixelaudit.metrics.rates import Rate
from pixelaudit.store import RunReader, queries

_NUMBER = r"\d{1,9}(?:\.\d*)?|\.\d+"
_TARGET = re.compile(r"(?:^|,)\s*target\s*=([^:,]+)(?:,|(?=:))", re.IGNORECASE)
_FORM = re.compile(
    rf"(?:(pixels|linf|l2)=({_NUMBER})(?:/([1-9]\d{{0,8}}))?)?(?(1):|:?)({_NUMBER})(%?)",
    re.IGNORECASE,
)
_ONLY_TARGETED = (
    "a targeted attack cannot show accuracy against every wrong answer: add an attack without a "
    "target, or name the target in the threshold, as in target=CLASS:85%"
)


@dataclass(frozen=True)
class Threshold:
    share: Fraction
    threat: ThreatModel | None  # None for the one with the lowest accuracy
    target: str | None = None

    @classmethod
    def parse(cls, given: str | float) -> "Threshold":
        """A number above 1 is a percentage, with or without its sign."""
        aim = _TARGET.search(str(given))
        if not (match := _FORM.fullmatch("".join(_TARGET.sub("", str(given), 1).split()))):
            raise InputError(
                f"cannot read the threshold {given!r}: write 40%, 0.4, pixels=1:40%, "
                "linf=2/255:40%, l2=0.5:40% or linf=2/255,target=cat:40%"
            )
        norm, top, bottom, number, percent = match.groups()
        share = Fraction(number) / (100 if percent or Fraction(number) > 1 else 1)
        target = aim[1].strip() if aim and aim[1].strip() != "all" else None
        if share > 1:
            raise InputError(f"no accuracy can reach the threshold {given}")
        if norm is None:
            return cls(share, None, target)
        norm, limit = cast(Norm, norm.lower()), float(top) / int(bottom or 1)
        threat = (
            threat_model(norm, int(limit))
            if norm == "pixels"
            else threat_model_for_eps(norm, limit)
        )
        if not threat.limit or (norm == "linf" and limit >= 1):
            raise InputError(f"the budget in {given} is 1 pixel or more, or an eps such as 8/255")
        return cls(share, threat, target)

    def require_among(self, attacks: Sequence[tuple[ThreatModel, object]]) -> None:
        """Refuses it if attacks with these threat models and targets cannot decide it."""
        self._require_threat([threat for threat, _ in attacks])
        is_untargeted = self.target is None
        if not self._is_searched(
            [b for b, aim in attacks if (aim in (None, "all")) == is_untargeted]
        ):
            raise InputError(_ONLY_TARGETED if is_untargeted else self._no_such_search())

    def shortfall(self, run: RunReader) -> str | None:
        """An image with an error or an inconclusive search is not known to be robust."""
        self._require_threat([attack.threat_model for attack in run.attacks])
        wanted = f"{float(100 * self.share):.10g}%"
        if run.info.is_partial:
            return f"the run is partial, so it cannot show an accuracy of {wanted}"
        target, failed = self._target_in(run), queries.samples_with(run, Status.ERROR)
        rates = {
            threat_model(norm, limit): Rate(
                len(np.setdiff1d(reach.verdicts(limit)[0], failed)),
                run.info.images if target is None else len(reach.samples),
            )
            for (aim, norm), reach in reaches(run).items()
            if aim == target and self._is_searched(reach.threats)
            for limit in ([self.threat.limit or 0] if self.threat else reach.limits)
        }
        if not rates and target is None:
            return _ONLY_TARGETED
        if not rates:
            raise InputError(self._no_such_search())
        threat, rate = min(rates.items(), key=lambda row: row[1].value or 0)
        if rate.total and Fraction(rate.count, rate.total) >= self.share:
            return None
        change = change_in_words(threat, None if target is None else target_name(run, target))
        reach = reaches(run)[target, threat.norm]
        decided = np.concatenate([*reach.verdicts(threat.limit or 0), failed])
        undecided = np.setdiff1d(reach.samples, decided).tolist()
        unknown = {"with errors": failed, "inconclusive": undecided}
        counts = " and ".join(f"{len(own):,} {kind}" for kind, own in unknown.items() if own)
        counting = f", counting {counts} as wrong" if counts else ""
        return f"accuracy within {change} is {rate}{counting}, below {wanted}"

    def _is_searched(self, threats: Sequence[ThreatModel]) -> bool:
        return bool(threats) if self.threat is None else is_among(self.threat, threats)

    def _require_threat(self, searched: Sequence[ThreatModel]) -> None:
        if not self._is_searched(searched):
            known = ", ".join(dict.fromkeys(str(b) for b in searched if b.limit)) or "other norms"
            raise InputError(f"no attack searches {self.threat}, only {known}")

    def _no_such_search(self) -> str:
        within = f" within {self.threat}" if self.threat else ""
        return f"no attack aims at {self.target}{within}"

    def _target_in(self, run: RunReader) -> Target:
        if self.target in (None, "random"):
            return self.target
        for attack in run.attacks:
            if attack.target == self.target and isinstance(index := target_of(run, attack), int):
                return index
        return Classes(run.info.classes, tuple(run.info.class_names)).index(str(self.target))
