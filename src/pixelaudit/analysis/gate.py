"""A floor for accuracy under attack, which a build can be failed on."""

import re
from dataclasses import dataclass
from fractions import Fraction
from typing import cast

from pixelaudit.analysis.accuracy import Reach, accuracy_curves, was_searched
from pixelaudit.core.budget import Budget, Norm
from pixelaudit.core.errors import InputError
from pixelaudit.store import RunReader

_NUMBER = r"\d{1,9}(?:\.\d*)?|\.\d+"
_FORM = re.compile(
    rf"(?:(pixels|linf|l2)=({_NUMBER})(?:/([1-9]\d{{0,8}}))?:)?({_NUMBER})(%?)", re.IGNORECASE
)


@dataclass(frozen=True)
class Threshold:
    share: Fraction
    budget: Budget | None  # None for the one with the lowest accuracy

    @classmethod
    def parse(cls, given: str | float) -> "Threshold":
        """A number above 1 is a percentage, with or without its sign."""
        if not (match := _FORM.fullmatch("".join(str(given).split()))):
            raise InputError(
                f"cannot read the threshold {given!r}: write 40%, 0.4, pixels=1:40%, "
                "linf=2/255:40% or l2=0.5:40%"
            )
        norm, top, bottom, number, percent = match.groups()
        share = Fraction(number) / (100 if percent or Fraction(number) > 1 else 1)
        if share > 1:
            raise InputError(f"no accuracy can reach the threshold {given}")
        if norm is None:
            return cls(share, None)
        norm, limit = cast(Norm, norm.lower()), float(top) / int(bottom or 1)
        budget = Budget(norm, int(limit)) if norm == "pixels" else Budget.for_eps(norm, limit)
        if not budget.limit or (norm == "linf" and limit >= 1):
            raise InputError(f"the budget in {given} is 1 pixel or more, or an eps such as 8/255")
        return cls(share, budget)

    def shortfall(self, run: RunReader) -> str | None:
        if self.budget is not None and not was_searched(run, self.budget):
            raise InputError(f"no attack of the run in {run.folder} searched up to {self.budget}")
        wanted = f"{float(100 * self.share):.10g}%"
        if run.info.seconds is None:
            return f"the run is partial, so it cannot show an accuracy of {wanted}"
        if self.budget is None:
            budget, rate = min(accuracy_curves(run).items(), key=lambda row: row[1].value or 0)
        else:
            budget = self.budget
            rate = Reach.of(run, budget.norm).accuracy(budget.limit or 0)
        if not rate.total:
            return f"no image has a result within {budget}, so none shows an accuracy of {wanted}"
        is_met = Fraction(rate.count, rate.total) >= self.share
        return None if is_met else f"accuracy within {budget} is {rate}, below {wanted}"
