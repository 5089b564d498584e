"""Robust accuracy: the worst case for each image, over all attacks, within each threat model."""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias, get_args

import numpy as np

from pixelaudit.core.arrays import Floats, Ints
from pixelaudit.core.outcome import TARGETS_BY_IMAGE
from pixelaudit.core.threat import Norm, ThreatModel, threat_model
from pixelaudit.core.upload import Upload
from pixelaudit.metrics.rates import Rate
from pixelaudit.store import AttackRecord, RunReader, queries

_IN_WORDS = {
    "random": "a random class",
    "least-likely": "the least likely class",
    "given": "the class given for each image",
}


class Confident(NamedTuple):
    """An answer that is wrong by a margin. A search for one overlooks those that are barely so."""

    target: int | str | None
    logits: float


Target: TypeAlias = int | str | Confident | None  # a class, one for each image, or None for any

_ROUND_LENGTHS = [
    round(digits * 10.0**power, 4) for power in range(-3, 4) for digits in (1, 1.5, 2, 3, 5, 7)
]


@dataclass(frozen=True)
class Reach:
    """How far each image was searched in one norm, and how little it took to fool it.

    With a target, only the images of other classes are here, and only the target fools them.
    """

    threats: list[ThreatModel]  # of the attacks
    samples: Ints
    smallest: Floats
    searched: Floats
    limits: list[float]  # at which the accuracy is given

    def verdicts(self, limit: float) -> tuple[Ints, Ints]:
        """The images that are still right within `limit`, and those that are wrong.

        An error or an inconclusive search says nothing about robustness, so it is in neither.
        """
        is_wrong = self.smallest <= limit
        return self.samples[~is_wrong & (self.searched >= limit)], self.samples[is_wrong]

    def accuracy(self, limit: float) -> Rate:
        right, wrong = self.verdicts(limit)
        return Rate(len(right), len(right) + len(wrong))


def reaches(run: RunReader, upload: Upload | None = None) -> dict[tuple[Target, Norm], Reach]:
    """For each target and norm that an attack of the run works in, the untargeted ones first.

    The attacks are those on this kind of file, or else those at the model's input.
    """
    groups: dict[Target, list[AttackRecord]] = defaultdict(list, {None: []})
    for attack in (attack for attack in run.attacks if attack.upload == upload):
        groups[target_of(run, attack)].append(attack)
    return {
        (target, norm): _reach(run, target, own)
        for target, attacks in groups.items()
        for norm in get_args(Norm)
        if (own := [attack for attack in attacks if attack.norm == norm])
    }


def accuracy_curves(run: RunReader) -> dict[Target, dict[ThreatModel, Rate]]:
    """For each norm, from its smallest limit up. Files come before the model's input."""
    curves: dict[Target, dict[ThreatModel, Rate]] = {None: {}}
    for upload in (*run.uploads, None):
        for (target, norm), reach in reaches(run, upload).items():
            curve = {threat_model(norm, at, upload): reach.accuracy(at) for at in reach.limits}
            curves.setdefault(target, {}).update(curve)
    return curves


def is_among(threat: ThreatModel, searched: Iterable[ThreatModel]) -> bool:
    """An attack within a larger limit does not look for the examples of a smaller one."""
    return not {threat, threat.within(None)}.isdisjoint(searched)


def target_name(run: RunReader, target: Target) -> str:
    if isinstance(target, Confident):
        aim = "any wrong class" if target.target is None else target_name(run, target.target)
        return f"{_IN_WORDS.get(aim, aim)}, by a margin of {target.logits:g} logits"
    return run.info.class_name(target) if isinstance(target, int) else str(target)


def change_in_words(threat: ThreatModel, target: str | None) -> str:
    if target is None:
        return str(threat)
    return f"{threat}, targeted at {_IN_WORDS.get(target, target)}"


def target_of(run: RunReader, attack: AttackRecord) -> Target:
    """`target=all` tries every wrong class, so it is as thorough as no target."""
    target: int | str | None = None if attack.target == "all" else attack.target
    if target not in (None, *TARGETS_BY_IMAGE):
        index = queries.target_class(run, attack)
        target = target if index is None else index
    return Confident(target, attack.confidence) if attack.confidence else target


def _reach(run: RunReader, target: Target, attacks: list[AttackRecord]) -> Reach:
    aim = target.target if isinstance(target, Confident) else target
    rows = queries.smallest_examples(run, attacks, aim)
    samples, smallest, searched = np.array(rows, float).reshape(-1, 3).T
    threats = [attack.threat_model for attack in attacks]
    limits = _limits(run, attacks[0].norm, threats, smallest)
    return Reach(threats, samples.astype(np.int64), smallest, searched, limits)


def _limits(
    run: RunReader, norm: Norm, threats: list[ThreatModel], smallest: Floats
) -> list[float]:
    """Those that were asked for; after a search for the smallest, those that it found."""
    limits = {threat.limit for threat in threats if threat.limit is not None}
    found = sorted({size for size in smallest.tolist() if 0 < size < math.inf})
    if threats[0].within(None) not in threats:
        return sorted(limits)
    if norm == "pixels":
        return sorted(limits | {1, *map(int, found)})
    if norm == "linf":
        # Larger examples, such as a pixel attack's, would only stretch the curve.
        largest = queries.largest_example(run, norm, threats[0].upload)
        return sorted(limits | {1 / 255, *(size for size in found if size <= largest)})
    first, last = (bisect_left(_ROUND_LENGTHS, (found or [0.5])[end]) for end in (0, -1))
    return sorted(limits | set(_ROUND_LENGTHS[first : last + 1]))
