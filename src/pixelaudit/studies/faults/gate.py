"""A ceiling for the chance that a fault changes the answer, which a build can be failed on."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction

from pixelaudit.core.classes import Classes
from pixelaudit.core.errors import InputError
from pixelaudit.core.text import counted
from pixelaudit.metrics.rates import exact_interval
from pixelaudit.studies.faults.counts import NO_FAULT, Measurement
from pixelaudit.studies.faults.kinds import parse_faults
from pixelaudit.studies.faults.rates import FaultRate, percentage

_SHARE = re.compile(r"(\d{1,9}(?:\.\d{0,18})?|\.\d{1,18})(e-\d\d?)?\s*(%?)")
_CLASS = re.compile(r"(?:^|[,:])\s*class\s*=")


@dataclass(frozen=True)
class Ceiling:
    share: Fraction
    faults: list[str]
    class_name: str | None

    @classmethod
    def parse(cls, given: str | float, measured: Sequence[str]) -> "Ceiling":
        """`[FAULT][,class=NAME]:SHARE`. Without a fault, it is for each that was `measured`."""
        scope, _, number = str(given).rpartition(":")
        if not (match := _SHARE.fullmatch(number.strip())):
            raise InputError(
                f"cannot read the threshold {given!r}: write 1%, 0.01, hot:pixels=1:1%, "
                "class=defect:1% or hot:pixels=1,class=defect:1%"
            )
        share = Fraction(match[1] + (match[2] or "")) / (100 if match[3] else 1)
        if share >= 1:
            raise InputError(f"every model meets the threshold {given}: write a share such as 1%")
        fault, *name = _CLASS.split(scope, maxsplit=1)
        faults = [text for text in measured if text != NO_FAULT]
        named = list(map(str, parse_faults(fault))) if fault.strip() else faults
        if missing := [text for text in named if text not in faults]:
            raise InputError(
                f"the threshold {given} is for {missing[0]}, but the faults are {', '.join(faults)}"
            )
        return cls(share, named, name[0].strip() if name else None)

    def label_among(self, classes: Classes) -> int | None:
        return None if self.class_name is None else classes.index(self.class_name)

    def shortfalls(self, found: Measurement, classes: Classes) -> Iterator[str]:
        label, wanted = self.label_among(classes), f"{float(100 * self.share):.10g}%"
        if found.is_partial:
            yield f"the measurement is partial, so it cannot show a rate of {wanted} or less"
            return
        # An image that failed before its class was known may be of any.
        images = [
            i for i in found.images if label is None or i.classes is None or label in i.classes
        ]
        of_class = "" if label is None else f" of class {classes.name(label)}"
        for fault in self.faults:
            rate = FaultRate(fault, images)
            if rate.value is None:
                yield f"no image{of_class} is right without a fault, so {fault} was not tried"
            elif (most := _at_most(rate)) > self.share:
                yield f"{fault} changes {_in_words(rate, most, of_class)}, above {wanted}"


def _at_most(rate: FaultRate) -> Fraction:
    """On these images. A sample of the placements may have missed some, and so may an error."""
    counts = rate.counts
    total = sum(
        (Fraction(c.changed, c.trials) for c in counts if c.is_exact), Fraction(rate.errors)
    )
    if sampled := [count for count in counts if not count.is_exact]:
        trials, shares = min(c.trials for c in sampled), sum(c.changed / c.trials for c in sampled)
        total += len(sampled) * Fraction(exact_interval(shares * trials, len(sampled) * trials)[1])
    return total / (len(counts) + rate.errors)


def _in_words(rate: FaultRate, most: Fraction, of_class: str) -> str:
    doubts = [f"counting {counted(rate.errors, 'image')} with errors as changed"] * (
        rate.errors > 0
    )
    doubts += ["allowing for its sample of the placements (--trials)"] * (not rate.is_exact)
    allowance = f", or up to {percentage(float(most))}% {' and '.join(doubts)}" if doubts else ""
    return f"{percentage(rate.value or 0)}% of the answers{of_class}{allowance}"
