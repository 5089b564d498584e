"""A floor for accuracy under attack, which a build can be failed on."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import cast

import numpy as np

from pixelaudit.analysis.accuracy import accuracy_curves, is_among, reaches
from pixelaudit.analysis.rates import Rate
from pixelaudit.core.budget import Budget, Norm
from pixelaudit.core.errors import InputError
from pixelaudit.store import RunReader

_FAILED = "SELECT DISTINCT sample FROM outcomes WHERE status = 'error'"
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

    def require_among(self, searched: Sequence[Budget]) -> None:
        if self.budget is not None and not is_among(self.budget, searched):
            known = ", ".join(dict.fromkeys(str(b) for b in searched if b.limit)) or "other norms"
            raise InputError(f"no attack searches {self.budget}, only {known}")

    def shortfall(self, run: RunReader) -> str | None:
        """An image with an error is not known to be robust, so here it counts as wrong."""
        self.require_among([attack.budget for attack in run.attacks])
        wanted = f"{float(100 * self.share):.10g}%"
        if run.info.is_partial:
            return f"the run is partial, so it cannot show an accuracy of {wanted}"
        failed = [sample for (sample,) in run.rows(_FAILED)]
        by_norm = reaches(run)
        counts = {
            b: len(np.setdiff1d(by_norm[b.norm].verdicts(b.limit or 0)[0], failed))
            for b in ([self.budget] if self.budget else accuracy_curves(run))
        }
        budget = min(counts, key=counts.__getitem__)
        if Fraction(counts[budget], run.info.images) >= self.share:
            return None
        rate = Rate(counts[budget], run.info.images)
        errors = f", counting {len(failed):,} with errors as wrong" if failed else ""
        return f"accuracy within {budget} is {rate}{errors}, below {wanted}"
