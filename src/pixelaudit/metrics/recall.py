"""Recall for each class: the share of its images that the model still finds it in."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pixelaudit.core.outcome import Status
from pixelaudit.core.threat import ThreatModel
from pixelaudit.metrics.accuracy import Reach, is_among, reaches
from pixelaudit.metrics.rates import Rate
from pixelaudit.store import RunReader, queries


class Recall(NamedTuple):
    """An image that is not known to keep its class counts as missed, and is also `undecided`."""

    rate: Rate
    undecided: int = 0


class Recalls:
    """For the classes that the run's images have, and that it attacked."""

    def __init__(self, run: RunReader) -> None:
        self._run, only = run, run.info.arguments.get("only")
        self._totals: dict[int, int] = defaultdict(int)
        self._unanswered: dict[int, int] = defaultdict(int)
        self._found: dict[int, set[int]] = defaultdict(set)  # the images in which each was found
        for sample, true, found in queries.labels_of(run):
            for label in (label for label in true if not only or label in only):
                self._totals[label] += 1
                if found is None:
                    self._unanswered[label] += 1
                elif label in found:
                    self._found[label].add(sample)

    def clean(self) -> dict[int, Recall]:
        return self._of({label: (len(self._found[label]), 0) for label in self._totals})

    def under_attack(
        self, budget: ThreatModel | None = None
    ) -> dict[ThreatModel, dict[int, Recall]]:
        """Within each threat model that was searched; or within this budget, wherever it was."""
        run, untargeted = self._run, dict[ThreatModel, Reach | None]()
        for upload in (*run.uploads, None):
            for reach in (r for (aim, _), r in reaches(run, upload).items() if aim is None):
                threats = [reach.threats[0].within(limit) for limit in reach.limits]
                if budget is not None:
                    threat = replace(budget, upload=upload)
                    threats = [threat] if is_among(threat, reach.threats) else []
                untargeted |= dict.fromkeys(threats, reach)
        # With several labels, a search for one of them shows its recall too.
        for attack in run.attacks if run.info.is_multi_label else ():
            if attack.threat_model.limit and not attack.confidence:
                untargeted.setdefault(attack.threat_model, None)
        failed = set(queries.samples_with(run, Status.ERROR))
        return {threat: self._within(threat, reach, failed) for threat, reach in untargeted.items()}

    def _within(
        self, threat: ThreatModel, reach: Reach | None, failed: set[int]
    ) -> dict[int, Recall]:
        verdicts = reach.verdicts(threat.limit or 0) if reach else (np.zeros(0), np.zeros(0))
        right, wrong = (set(samples.tolist()) for samples in verdicts)
        held, missed = self._by_label(threat) if self._run.info.is_multi_label else ({}, {})
        counts = {}
        for label in self._totals:
            found = self._found[label]
            kept = found & (right | held.get(label, set())) - failed
            # An image with several labels may have been fooled about another one.
            lost = missed.get(label, set()) if self._run.info.is_multi_label else wrong
            counts[label] = len(kept), len(found - kept - lost)
        return self._of(counts)

    def _by_label(self, threat: ThreatModel) -> list[dict[int, set[int]]]:
        tables: list[dict[int, set[int]]] = [defaultdict(set), defaultdict(set)]
        for table, pairs in zip(tables, queries.labels_tried(self._run, threat), strict=True):
            for sample, label in pairs:
                table[label].add(sample)
        return tables

    def _of(self, counts: Mapping[int, tuple[int, int]]) -> dict[int, Recall]:
        return {
            label: Recall(Rate(kept, self._totals[label]), undecided + self._unanswered[label])
            for label, (kept, undecided) in sorted(counts.items())
        }
