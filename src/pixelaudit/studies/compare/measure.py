"""Two runs on the same images, compared image by image."""

import hashlib
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from typing import Any

from pixelaudit.api.result import Run, as_result
from pixelaudit.core.differences import differences
from pixelaudit.core.errors import InputError
from pixelaudit.core.threat import threat_model
from pixelaudit.metrics.accuracy import change_in_words, is_among, reaches, target_name
from pixelaudit.metrics.certified import certificates
from pixelaudit.store import RunReader
from pixelaudit.studies.compare.result import EXTRA, Comparison, Difference, stored_comparisons


def compare(a: Run, b: Run) -> Comparison:
    """Accuracy in run `b` less that in run `a`, on the images that they share. `b` keeps it."""
    with as_result(a).store.snapshot() as first, as_result(b).store.snapshot() as second:
        found = _pair_up(first, second)
        kept = [other for other in stored_comparisons(second) if not _is_outdated(other, found)]
    problems = second.save_extra(EXTRA, list(map(asdict, [*kept, found])))
    return Comparison(found.a, found.b, found.rows, [*found.notes, *problems])


def _is_outdated(old: Comparison, new: Comparison) -> bool:
    return old.a == new.a and (old.a_folder_digest == new.a_folder_digest or old.rows == new.rows)


def _pair_up(a: RunReader, b: RunReader) -> Comparison:
    partners, notes = _partners(a, b)
    right_a, right_b = ({s.index: s.prediction == s.label for s in run.samples()} for run in (a, b))
    rows = [_difference("none", ((right_a[i], right_b[j]) for i, j in partners.items()))]
    in_a, in_b = (
        {(*key, u): reach for u in (*run.uploads, None) for key, reach in reaches(run, u).items()}
        for run in (a, b)
    )
    for target, norm, upload in (key for key in in_a if key in in_b):
        sides = in_a[target, norm, upload], in_b[target, norm, upload]
        aim = None if target is None else target_name(b, target)
        for limit in sorted({*sides[0].limits, *sides[1].limits}):
            threat = threat_model(norm, limit, upload)
            if all(is_among(threat, side.threats) for side in sides):
                one, other = (_verdicts(*side.verdicts(limit)) for side in sides)
                pairs = [(one[i], other[j]) for i, j in partners.items() if i in one and j in other]
                change = change_in_words(threat, aim)
                rows += [_difference(change, pairs)] if pairs else []
    rows += _certified(a, b, partners)
    if len(rows) == 1:
        notes.append("The runs share no threat model, so only clean accuracy is compared.")
    names = (f"{run.folder.name} ({run.info.model})" for run in (a, b))
    notes += _cautions(a, b, len(partners))
    digest = hashlib.sha256(os.fsencode(a.folder) + a.info.started.encode()).hexdigest()[:12]
    return Comparison(next(names), next(names), rows, notes, digest)


def _certified(a: RunReader, b: RunReader, partners: dict[int, int]) -> Iterator[Difference]:
    """Where only one run has certificates, the other has none to its credit."""
    in_a, in_b = certificates(a), certificates(b)
    for threat in in_a | in_b:
        one, other = (own[threat].certified if threat in own else set() for own in (in_a, in_b))
        pairs = ((i in one, j in other) for i, j in partners.items())
        yield _difference(f"{threat}, certified", pairs)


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
    has_names = all(any(s.name != str(s.index) for s in run.samples()) for run in (a, b))
    options = {}
    can_use_names = not is_alike and (is_same_file or has_names)
    for column in ("digest", "name") if can_use_names else ("digest",):
        first, second = _keyed(a, column), _keyed(b, column)
        options[column] = [(first[key], second[key]) for key in first if key in second]
    column, shared = max(options.items(), key=lambda option: len(option[1]))
    if not shared:
        raise InputError(f"{a.folder} and {b.folder} have no image in common")
    for (_, one), (_, other) in shared if a.info.labels == b.info.labels == "given" else ():
        if one != other and a.info.class_name(one) != b.info.class_name(other):
            raise InputError(f"{a.folder} and {b.folder} give the same image other labels")
    by_name = "The models resize differently, so images are paired by name, not by content."
    partners = {one: other for (one, _), (other, _) in shared}
    return partners, [by_name] if column == "name" else []


def _keyed(run: RunReader, column: str) -> dict[tuple[str, int], tuple[int, Any]]:
    """Each image's place and label. Copies of an image pair up in turn."""
    seen: Counter[str] = Counter()
    keyed = {}
    for sample in run.samples():
        seen[key := getattr(sample, column)] += 1
        keyed[key, seen[key]] = sample.index, sample.label
    return keyed


def _scope(run: RunReader) -> dict[str, Any]:
    rule = {name: run.info.model_settings.get(name) for name in ("threshold", "top_k")}
    return rule | {name: run.info.arguments.get(name) for name in ("only", "region")}


def _cautions(a: RunReader, b: RunReader, shared: int) -> Iterator[str]:
    if shared < max(a.info.images, b.info.images):
        yield (
            f"A has {a.info.images:,} images and B has {b.info.images:,}: "
            f"the {shared:,} with a result in both are compared."
        )
    scopes = [_scope(run) for run in (a, b)]
    if changed := differences(*scopes):
        yield f"The runs do not ask the same question: A has {', '.join(changed)}."
    for name, run, other in (("A", a, b), ("B", b, a)):
        if run.info.is_partial:
            yield f"{name} is partial."
        if run.info.labels == "predicted":
            yield f"{name} has no labels: its model's own predictions stand in for them."
        if run.info.judge not in (None, other.info.judge):
            yield f"Only {name}'s files were judged by {run.info.judge}."
        if own := [attack.text for attack in run.attacks if not other.samples_of(attack.text)]:
            yield f"Only {name} ran {', '.join(own)}, so its search differs too."
