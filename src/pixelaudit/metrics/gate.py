"""A floor for accuracy or recall, which a build can be failed on."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import NamedTuple, cast, get_args

import numpy as np

from pixelaudit.core.classes import Classes
from pixelaudit.core.errors import InputError
from pixelaudit.core.outcome import TARGETS_BY_IMAGE, Status
from pixelaudit.core.threat import Norm, ThreatModel, threat_model, threat_model_for_eps
from pixelaudit.core.upload import FileFormat
from pixelaudit.metrics.accuracy import (
    Target,
    change_in_words,
    is_among,
    reaches,
    target_name,
    target_of,
)
from pixelaudit.metrics.certified import certificates
from pixelaudit.metrics.rates import Rate
from pixelaudit.metrics.recall import Recalls
from pixelaudit.store import RunReader, queries

_NUMBER = r"\d{1,9}(?:\.\d*)?|\.\d+"
_SHARE = re.compile(rf"({_NUMBER})(%?)")
_LIMIT = re.compile(rf"({_NUMBER})(?:/([1-9]\d{{0,8}}))?")
_KEYS = (*get_args(Norm), "clean", "certified", "target", "class", "file")
_ONLY_TARGETED = (
    "a targeted attack, or one with a confidence, cannot show accuracy against every wrong answer: "
    "add a plain attack, or name the target in the threshold, as in target=CLASS:85%"
)


class _Figure(NamedTuple):
    name: str
    rate: Rate
    counted_as_wrong: dict[str, int]  # images, by why they are not known to be right


@dataclass(frozen=True)
class Threshold:
    """It is for the lowest of the figures that its conditions allow, in files or not."""

    share: Fraction
    threat: ThreatModel | None = None
    target: str | None = None
    label: str | None = None  # it is for the recall of this class
    file: str | None = None
    is_clean: bool = False
    is_certified: bool = False  # it is for the lower bound

    @classmethod
    def parse(cls, given: str | float) -> "Threshold":
        """A number above 1 is a percentage, with or without its sign."""
        unreadable = InputError(
            f"cannot read the threshold {given!r}: write 40%, 0.4, clean:95%, pixels=1:40%, "
            "l2=0.5:40% or linf=2/255:40%. Before the colon, add certified, class=NAME, "
            "target=NAME or file=jpeg, as in linf=2/255,class=cat:40%"
        )
        head, _, tail = str(given).rpartition(":")
        pairs = [part.partition("=") for part in filter(str.strip, head.split(","))]
        terms = {key.strip().lower(): value.strip() for key, _, value in pairs}
        norms = [cast(Norm, key) for key in terms if key in get_args(Norm)]
        is_known = all(
            key in _KEYS and bool(value) != (key in ("clean", "certified"))
            for key, value in terms.items()
        )
        match = _SHARE.fullmatch("".join(tail.split()))
        if not match or not is_known or len(terms) < len(pairs) or len(norms) > 1:
            raise unreadable
        share = Fraction(match[1]) / (100 if match[2] or Fraction(match[1]) > 1 else 1)
        if share > 1:
            raise InputError(f"no accuracy can reach the threshold {given}")
        file = terms["file"].lower().replace("jpg", "jpeg") if "file" in terms else None
        if file not in (None, *get_args(FileFormat)):
            raise unreadable
        is_clash = "clean" in terms and bool(terms.keys() - {"clean", "class"})
        is_clash |= "certified" in terms and bool(terms.keys() - {"certified", "class", "pixels"})
        if is_clash or {"class", "target"} <= terms.keys():
            raise InputError(f"the conditions of the threshold {given} do not go together")
        target = None if terms.get("target") == "all" else terms.get("target")
        threshold = cls(share, None, target, terms.get("class"), file, "clean" in terms)
        threshold = replace(threshold, is_certified="certified" in terms)
        if not norms:
            return threshold
        if not (limit := _LIMIT.fullmatch("".join(terms[norms[0]].split()))):
            raise unreadable
        return replace(threshold, threat=_budget(norms[0], float(limit[1]) / int(limit[2] or 1)))

    def require_among(self, attacks: Sequence[tuple[ThreatModel, object]]) -> None:
        """Refuses it if attacks with these threat models and targets cannot decide it."""
        if self.is_clean:
            return
        self._require_threat([threat for threat, _ in attacks])
        is_untargeted = self.target is None
        own = [threat for threat, aim in attacks if (aim in (None, "all")) == is_untargeted]
        if self.label is None and not self._allowed(own):
            raise InputError(_ONLY_TARGETED if is_untargeted else self._no_such_search())

    def shortfall(self, run: RunReader) -> str | None:
        """An image with an error or an inconclusive search is not known to be robust."""
        if not self.is_clean:
            self._require_threat([attack.threat_model for attack in run.attacks])
        wanted = f"{float(100 * self.share):.10g}%"
        if run.info.is_partial:
            return f"the run is partial, so it cannot show an accuracy of {wanted}"
        figures = list(self._certified(run))
        if self.is_certified and not figures:
            return f"nothing was certified, so the run cannot show a certified accuracy of {wanted}"
        if not self.is_certified:
            figures += self._accuracies(run) if self.label is None else self._recalls(run)
        if not figures and self.target is None:
            return _ONLY_TARGETED
        if not figures:
            raise InputError(self._no_such_search())
        name, rate, unknown = min(figures, key=lambda figure: figure.rate.value or 0)
        if rate.total and Fraction(rate.count, rate.total) >= self.share:
            return None
        counts = " and ".join(f"{count:,} {kind}" for kind, count in unknown.items() if count)
        counting = f", counting {counts} as wrong" if counts else ""
        return f"{name} is {rate}{counting}, below {wanted}"

    def _certified(self, run: RunReader) -> Iterator[_Figure]:
        """If it is asked for, or in place of the accuracy within a budget that nothing searched."""
        if self.is_clean or self.target is not None:
            return
        searched = [t for (aim, _), r in reaches(run).items() if aim is None for t in r.threats]
        for threat, (certified, _, _) in certificates(run).items():
            if not self._allowed([threat]) or (
                is_among(threat, searched) and not self.is_certified
            ):
                continue
            name, rate = "accuracy", Rate(len(certified), run.info.images)
            if self.label is not None:
                label = _classes_of(run).index(self.label)
                own = [sample for sample, true, _ in queries.labels_of(run) if label in true]
                name = f"recall of {run.info.class_name(label)}"
                rate = Rate.of(index in certified for index in own)
            yield _Figure(f"certified {name} within {threat}", rate, {})

    def _accuracies(self, run: RunReader) -> Iterator[_Figure]:
        if self.is_clean:
            _, answered, right = queries.clean_counts(run)
            unknown = {"with errors": run.info.images - answered}
            yield _Figure("clean accuracy", Rate(right, run.info.images), unknown)
            return
        target, failed = self._target_in(run), queries.samples_with(run, Status.ERROR)
        aim = None if target is None else target_name(run, target)
        for upload in (*run.uploads, None):
            for (own, _), reach in reaches(run, upload).items():
                if own != target or not self._allowed(reach.threats):
                    continue
                total = run.info.images if target is None else len(reach.samples)
                for limit in [self.threat.limit or 0] if self.threat else reach.limits:
                    right_ones, wrong = reach.verdicts(limit)
                    undecided = np.setdiff1d(reach.samples, [*right_ones, *wrong, *failed])
                    yield _Figure(
                        f"accuracy within {change_in_words(reach.threats[0].within(limit), aim)}",
                        Rate(len(np.setdiff1d(right_ones, failed)), total),
                        {"with errors": len(failed), "inconclusive": len(undecided)},
                    )

    def _recalls(self, run: RunReader) -> Iterator[_Figure]:
        label = _classes_of(run).index(self.label or "")
        name, recalls = f"recall of {run.info.class_name(label)}", Recalls(run)
        if label not in recalls.clean():
            raise InputError(f"the run has no image of {self.label}, and so no recall for it")
        if self.is_clean:
            rate, undecided = recalls.clean()[label]
            yield _Figure(f"clean {name}", rate, {"with errors": undecided})
            return
        for threat, table in recalls.under_attack(self.threat).items():
            if self._allowed([threat]):
                rate, undecided = table[label]
                yield _Figure(f"{name} within {threat}", rate, {"undecided": undecided})

    def _allowed(self, threats: Sequence[ThreatModel]) -> bool:
        """Whether a search with one of these threat models bears on it."""
        own = [t for t in threats if self.file in (None, t.upload and t.upload.format)]
        at_input = [replace(threat, upload=None) for threat in own]
        return bool(own) if self.threat is None else is_among(self.threat, at_input)

    def _require_threat(self, searched: Sequence[ThreatModel]) -> None:
        if not searched:
            raise InputError("the run has no attack, and so no robust accuracy")
        if not self._allowed(searched):
            known = ", ".join(dict.fromkeys(str(b) for b in searched if b.limit)) or "other norms"
            wanted = filter(None, [self.threat, self.file and f"a {self.file.upper()} file"])
            raise InputError(f"no attack searches {' in '.join(map(str, wanted))}, only {known}")

    def _no_such_search(self) -> str:
        within = f" within {self.threat}" if self.threat else ""
        return f"no attack aims at {self.target}{within}"

    def _target_in(self, run: RunReader) -> Target:
        if self.target in (None, *TARGETS_BY_IMAGE):
            return self.target
        for attack in run.attacks:
            if attack.target == self.target and isinstance(index := target_of(run, attack), int):
                return index
        return _classes_of(run).index(str(self.target))


def _budget(norm: Norm, limit: float) -> ThreatModel:
    threat = (
        threat_model(norm, int(limit)) if norm == "pixels" else threat_model_for_eps(norm, limit)
    )
    if not threat.limit or (norm == "linf" and limit >= 1):
        raise InputError(
            f"a threshold's budget is 1 pixel or more, or an eps such as 8/255, not {limit:g}"
        )
    return threat


def _classes_of(run: RunReader) -> Classes:
    return Classes(run.info.classes, tuple(run.info.class_names))
