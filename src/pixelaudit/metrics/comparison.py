"""Two runs on the same images, compared image by image."""

import hashlib
import math
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

from scipy.special import ndtri

from pixelaudit.core.errors import InputError
from pixelaudit.core.threat import threat_model
from pixelaudit.metrics.accuracy import change_in_words, is_among, reaches, target_name
from pixelaudit.metrics.rates import Rate, sign_test
from pixelaudit.store import RunReader

COMPARISONS = "comparisons"
_NAMED = "SELECT 1 FROM samples WHERE name != CAST(id AS TEXT) LIMIT 1"
_JUDGED = (
    "SELECT id, {}, label, prediction = label FROM samples WHERE digest IS NOT NULL ORDER BY id"
)


@dataclass(frozen=True)
class Difference:
    """In accuracy within one budget, B less A, over the images that have a result in both."""

    change: str  # "none", or the budget
    images: int
    both: int  # right in both runs
    only_a: int
    only_b: int

    @property
    def a(self) -> Rate:
        return Rate(self.both + self.only_a, self.images)

    @property
    def b(self) -> Rate:
        return Rate(self.both + self.only_b, self.images)

    @property
    def value(self) -> float:
        return (self.only_b - self.only_a) / self.images

    @property
    def interval(self) -> tuple[float, float]:
        """Bonett and Price's 95% interval for paired proportions."""
        count = self.images + 2
        gained, lost = (self.only_b + 1) / count, (self.only_a + 1) / count
        reach = float(ndtri(0.975)) * math.sqrt((gained + lost - (gained - lost) ** 2) / count)
        return max(gained - lost - reach, -1), min(gained - lost + reach, 1)

    @property
    def p_value(self) -> float:
        """McNemar's exact test, two-sided."""
        return sign_test(self.only_a, self.only_b)

    def as_dict(self) -> dict[str, Any]:
        figures = {"difference": self.value, "interval": self.interval, "p_value": self.p_value}
        return asdict(self) | {"a": self.a.as_dict(), "b": self.b.as_dict()} | figures


@dataclass(frozen=True)
class Paired:
    a: str  # each run's folder name and model
    b: str
    rows: list[Difference]
    notes: list[str]
    a_folder_digest: str = ""  # tells runs of one name apart


def pair_up(a: RunReader, b: RunReader) -> Paired:
    partners, notes = _partners(a, b)
    right_a, right_b = ({i: r for i, _, _, r in run.rows(_JUDGED.format("0"))} for run in (a, b))
    rows = [_difference("none", ((right_a[i], right_b[j]) for i, j in partners.items()))]
    in_a, in_b = reaches(a), reaches(b)
    for target, norm in (key for key in in_a if key in in_b):
        sides = in_a[target, norm], in_b[target, norm]
        aim = None if target is None else target_name(b, target)
        for limit in sorted({*sides[0].limits, *sides[1].limits}):
            if all(is_among(threat_model(norm, limit), side.budgets) for side in sides):
                one, other = (_verdicts(*side.verdicts(limit)) for side in sides)
                pairs = [(one[i], other[j]) for i, j in partners.items() if i in one and j in other]
                change = change_in_words(threat_model(norm, limit), aim)
                rows += [_difference(change, pairs)] if pairs else []
    if len(rows) == 1:
        notes.append("The runs share no budget, so only clean accuracy is compared.")
    names = (f"{run.folder.name} ({run.info.model})" for run in (a, b))
    notes += _cautions(a, b, len(partners))
    digest = hashlib.sha256(os.fsencode(a.folder) + a.info.started.encode()).hexdigest()[:12]
    return Paired(next(names), next(names), rows, notes, digest)


def stored_comparisons(run: RunReader) -> list[Paired]:
    def revive(stored: list[dict[str, Any]]) -> list[Paired]:
        return [replace(Paired(**p), rows=[Difference(**row) for row in p["rows"]]) for p in stored]

    return run.extra(COMPARISONS, revive) or []


def _verdicts(right: Any, wrong: Any) -> dict[int, bool]:
    return dict.fromkeys(right.tolist(), True) | dict.fromkeys(wrong.tolist(), False)


def _difference(change: str, pairs: Iterable[tuple[bool, bool]]) -> Difference:
    counts = Counter(pairs)
    return Difference(
        change, counts.total(), counts[True, True], counts[True, False], counts[False, True]
    )


def _partners(a: RunReader, b: RunReader) -> tuple[dict[int, int], list[str]]:
    """Each image of A with its place in B. Models that resize differently never share pixels."""
    resizings = {run.info.identity.get("resizing digest") for run in (a, b)} - {None}
    is_alike = a.info.size == b.info.size and len(resizings) < 2
    # An array's images are named by their places, which say nothing unless it is the same file.
    is_same_file = a.info.arguments.get("data", 0) == b.info.arguments.get("data", 1)
    has_names = all(any(run.rows(_NAMED)) for run in (a, b))
    options = {}
    for column in ["digest", *["name"] * bool(not is_alike and (is_same_file or has_names))]:
        first, second = _keyed(a, column), _keyed(b, column)
        options[column] = [(first[key], second[key]) for key in first if key in second]
    column, shared = max(options.items(), key=lambda option: len(option[1]))
    if not shared:
        raise InputError(f"{a.folder} and {b.folder} have no image in common")
    for (_, one), (_, other) in shared if a.info.labels == b.info.labels == "given" else ():
        if one != other and a.info.class_name(one) != b.info.class_name(other):
            raise InputError(f"{a.folder} and {b.folder} give the same image other labels")
    by_name = "The models resize differently, so images are paired by name, not by content."
    return {one: other for (one, _), (other, _) in shared}, [by_name] * (column == "name")


def _keyed(run: RunReader, column: str) -> dict[tuple[str, int], tuple[int, int]]:
    """Each image's place and label. Copies of an image pair up in turn."""
    seen: Counter[str] = Counter()
    keyed = {}
    for index, key, label, _ in run.rows(_JUDGED.format(column)):
        seen[key] += 1
        keyed[key, seen[key]] = index, label
    return keyed


def _cautions(a: RunReader, b: RunReader, shared: int) -> Iterator[str]:
    if shared < max(a.info.images, b.info.images):
        yield (
            f"A has {a.info.images:,} images and B has {b.info.images:,}: "
            f"the {shared:,} with a result in both are compared."
        )
    for name, run, other in (("A", a, b), ("B", b, a)):
        if run.info.is_partial:
            yield f"{name} is partial."
        if run.info.labels == "predicted":
            yield f"{name} has no labels: its model's own predictions stand in for them."
        if own := [attack.text for attack in run.attacks if not other.samples_of(attack.text)]:
            yield f"Only {name} ran {', '.join(own)}, so its search differs too."
