"""Tries each defence and detector on a run's examples, and against a fresh attack."""

import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np

from pixelaudit.api.audit import audit, cost_in_words
from pixelaudit.api.defended import defended
from pixelaudit.api.result import Result
from pixelaudit.attacks.base import Attack, L0Attack
from pixelaudit.core.arrays import Floats, Ints, Pixels
from pixelaudit.core.outcome import TARGETS_BY_IMAGE, Outcome, Status
from pixelaudit.data import Dataset
from pixelaudit.defences import Defence, Detector, IsolatedPixel, MaskDisagreement, Masking
from pixelaudit.defences.detectors import fewest_to_fit, threshold_for
from pixelaudit.metrics.rates import Rate
from pixelaudit.models import Model
from pixelaudit.oracle.confirmation import Judge
from pixelaudit.report.progress import ProgressDisplay
from pixelaudit.studies.defend.result import Measure
from pixelaudit.studies.source import at_full_strength

_MOST_EXAMPLES = 2000


class Evaluation:
    def __init__(
        self,
        result: Result,
        judge: Judge,
        clean: Dataset,
        digests: list[str],
        attacks: Sequence[Attack],
        limit: int,
        false_positive_rate: float,
        progress: bool,
    ) -> None:
        self._judge, model = judge, judge.model.for_inputs
        self._run, self._model, self._data, self._attacks = result.store, model, clean, attacks
        self._limit, self._rate, self._progress = limit, false_positive_rate, progress
        self._digests = digests
        # Each half of the images is judged by the other's threshold. Copies of an image share one.
        self._half = {digest: rank % 2 for rank, digest in enumerate(sorted(set(digests)))}
        self._strong = {a: at_full_strength(result, a, model, progress) for a in attacks}
        self._stored = {
            attack: sorted(run.store.examples(name), key=lambda e: e.digest)[:_MOST_EXAMPLES]
            for attack, (run, name) in self._strong.items()
        }
        own = " + ".join(model.provenance.defences)
        self._baseline = f"only {own}" if own else "no defence"
        self.notes: list[str] = []

    def run(
        self, defences: Sequence[Defence], detectors: Sequence[Detector]
    ) -> tuple[list[Measure], dict[str, Detector]]:
        display = ProgressDisplay(1 + len(defences) + len(detectors), self._progress)
        searched = min(self._limit, len(self._data))
        searches = 1 + len(defences) + sum(d.hides_below is not None for d in defences)
        searches += sum(isinstance(detector, IsolatedPixel) for detector in detectors)
        stored = {record.text: record.queries for record in self._run.attacks}
        shape = tuple(self._run.info.size)
        caps = {a: stored.get(str(a), a.query_cap(shape)) for a in self._attacks}
        display.say(
            f"Measuring on {len(self._data):,} clean images, and attacking {searched:,} of them "
            f"afresh: at most {cost_in_words(caps, searched * searches, self._run.info.classes)}."
        )
        rows: list[Measure] = []
        fitted: dict[str, Detector] = {}
        with display:
            bare, _ = self._predict(self._clean(), None)
            self._bare = bare
            if self._data.labels is None:
                self._data = replace(self._data, labels=bare)
            for defence in [None, *defences]:
                rows += self._defence(defence, bare)
                display.advance(1)
            for detector in detectors:
                name = detector.name
                if detector.threshold not in (None, type(detector).threshold):
                    name += f" above {detector.threshold:.4g}"
                name += f" ({len(fitted) + 1})" if name in fitted else ""
                own, fitted[name] = self._detector(detector, name)
                rows += own
                display.advance(1)
        order = list(map(str, self._attacks))
        self.notes = list(dict.fromkeys(self.notes))
        return sorted(rows, key=lambda row: order.index(row.attack)), fitted

    def _clean(self) -> Iterator[Pixels]:
        return map(self._data.read, range(len(self._data)))

    def _examples(self, attack: Attack) -> Iterator[Pixels]:
        run, _ = self._strong[attack]
        return (run.store.picture(example.path) for example in self._stored[attack])

    def _halves_of(self, digests: Iterable[str]) -> Ints:
        """An example goes with its clean image."""
        return np.array([self._half.get(d, int(d[-1], 16) % 2) for d in digests], int)

    def _predict(self, images: Iterable[Pixels], defence: Defence | None) -> tuple[Ints, float]:
        """The classes, and the seconds that the defence took."""
        if isinstance(defence, Masking):  # it takes the place of the plain pass
            judge, started = Judge(defended(self._model, defence)), time.perf_counter()
            answers = [judge.model.rule.best(judge.logits([image])[0]) for image in images]
            return np.array(answers, int), time.perf_counter() - started
        waiting, classes, seconds = iter(images), list[int](), 0.0
        while part := list(islice(waiting, self._judge.batch_size)):
            started = time.perf_counter()
            shown = part if defence is None else list(defence(np.stack(part)))
            seconds += time.perf_counter() - started
            classes += map(self._judge.model.rule.best, self._judge.logits(shown))
        return np.array(classes, int), seconds

    def _defence(self, defence: Defence | None, bare: Ints) -> Iterator[Measure]:
        assert self._data.labels is not None
        shown = list(range(len(self._data)))
        if isinstance(defence, Masking):  # each image takes it many passes
            shown = list(self._data.sample(self._limit, self._run.info.seed))
        images, truth = map(self._data.read, shown), self._data.labels[shown]
        classes, seconds = (bare, 0) if defence is None else self._predict(images, defence)
        right, count = classes == truth, len(classes)
        model = self._model if defence is None else defended(self._model, defence)
        for attack in self._attacks:
            if isinstance(defence, Masking) and not isinstance(attack, L0Attack):
                self.notes.append(
                    f"Masking is for a few pixels, and was not tried against {attack}."
                )
                continue
            restored, _ = self._predict(self._examples(attack) if defence else (), defence)
            labels = [example.label for example in self._stored[attack]] if defence else []
            # A stored example that still works is a success too, whatever the fresh search finds.
            broken = {
                example.digest
                for example, answer in zip(self._stored[attack], restored, strict=False)
                if answer != example.label
                and (attack.target in (None, "all") or answer == self._aim(attack))
            }
            fresh = self._fresh(model, attack)
            yield Measure(
                str(attack),
                "none" if defence is None else "defence",
                self._baseline if defence is None else str(defence),
                *self._rates(_searches(fresh), attack, broken),
                clean_accuracy=Rate.of(right),
                accuracy_lost=float((bare[shown] == truth).mean() - right.mean()),
                undone=Rate.of(restored == labels) if defence else None,
                added_seconds=seconds / count if defence else None,
                certified=fresh.summary().certified.get(attack.threat_model),
            )

    def _detector(self, detector: Detector, name: str) -> tuple[list[Measure], Detector]:
        started = time.perf_counter()
        clean = detector.score(self._clean())
        seconds = (time.perf_counter() - started) / len(clean)
        limits = None if detector.threshold is None else np.full(2, detector.threshold)
        halves = self._halves_of(self._digests)
        if limits is None and np.bincount(halves, minlength=2).min() >= fewest_to_fit(self._rate):
            limits = np.array([threshold_for(clean[halves != half], self._rate) for half in (0, 1)])
            detector = replace(detector, threshold=threshold_for(clean, self._rate))
        elif limits is None:
            self.notes.append(
                f"Thresholds for {self._rate:.1%} false positives need "
                f"{2 * fewest_to_fit(self._rate)} different clean images; --data gives more."
            )
        rows = []
        for attack in self._attacks:
            scores = detector.score(self._examples(attack))
            row = Measure(
                str(attack), "detector", name, added_seconds=seconds,
                auc=roc_auc(clean, scores), threshold=detector.threshold,
            )  # fmt: skip
            if limits is not None:
                own = self._halves_of(example.digest for example in self._stored[attack])
                detected, flagged = Rate.of(scores > limits[own]), Rate.of(clean > limits[halves])
                row = replace(row, detected=detected, false_positives=flagged)
                if isinstance(detector, IsolatedPixel) and isinstance(attack, L0Attack):
                    success, accuracy = self._evade(detector, attack)
                    row = replace(row, fresh_success=success, fresh_accuracy=accuracy)
            pixels = attack.threat_model.radius if isinstance(attack, L0Attack) else np.inf
            if isinstance(detector, MaskDisagreement) and pixels <= detector.pixels:
                is_safe = detector.certifies_scores(clean) & (self._bare == self._data.labels)
                row = replace(row, certified=Rate.of(is_safe))
            rows.append(row)
        return rows, detector

    def _evade(self, detector: IsolatedPixel, attack: L0Attack) -> tuple[Rate, Rate]:
        """A search that keeps its pixels just under the threshold. False alarms count as wrong."""
        hidden = attack.model_copy(update={"hide_below": detector.threshold})

        def behind_detector(outcome: Outcome) -> Outcome:
            if outcome.status not in (Status.FOOLED, Status.NOT_FOUND, Status.CERTIFIED):
                return outcome
            if detector.flags([self._data.read(outcome.index)])[0]:
                return replace(outcome, status=Status.ALREADY_WRONG)
            is_caught = detector.flags(example.image for example in outcome.examples).all()
            return replace(outcome, status=Status.NOT_FOUND) if is_caught else outcome

        fresh = self._fresh(self._model, hidden)
        return self._rates(map(behind_detector, _searches(fresh)), attack, set())

    def _aim(self, attack: Attack) -> int | None:
        assert self._model.classes is not None
        if attack.target is None or attack.target in ("all", *TARGETS_BY_IMAGE):
            return None
        return self._model.classes.index(attack.target)

    def _rates(
        self, outcomes: Iterable[Outcome], attack: Attack, broken: set[str]
    ) -> tuple[Rate, Rate]:
        """Success, and robust accuracy. That is over the same images whatever the defence.

        An image may have two searches, and the worse counts. An error or an inconclusive
        search is not robust.
        """
        by_status: dict[Status, set[int]] = {status: set() for status in Status}
        assert self._data.labels is not None
        for outcome in outcomes:
            if self._data.labels[outcome.index] != self._aim(attack):
                by_status[outcome.status].add(outcome.index)
        fooled, unfound = by_status[Status.FOOLED], by_status[Status.NOT_FOUND]
        unfound |= by_status[Status.CERTIFIED]
        fooled |= {index for index in unfound if self._digests[index] in broken}
        held = unfound - fooled - by_status[Status.ERROR] - by_status[Status.INCONCLUSIVE]
        images = set().union(*by_status.values())
        return Rate(len(fooled), len(fooled) + len(held)), Rate(len(held), len(images))

    def _fresh(self, model: Model, attack: Attack) -> Result:
        result = audit(
            model, self._data, attacks=attack, seed=self._run.info.seed, limit=self._limit,
            region=self._run.info.arguments.get("region"), allow_chance=True, progress=False,
        )  # fmt: skip
        if errors := result.store.errors(limit=1):
            self.notes.append(
                f"Some searches of {attack} on {model.name} failed, and their images count as "
                f"wrong: {errors[0][1]}."
            )
        return result


def _searches(result: Result) -> Iterator[Outcome]:
    for attack in result.attacks:
        if attack.is_search:
            yield from result.outcomes_of(attack.text)


def roc_auc(clean: Floats, examples: Floats) -> float | None:
    """The chance that an example outscores a clean image, with ties as half."""
    if not (len(clean) and len(examples)):
        return None
    ordered = np.sort(clean)
    beaten = np.searchsorted(ordered, examples, "left") + np.searchsorted(
        ordered, examples, "right"
    )
    return float(beaten.mean() / 2 / len(clean))
