"""One attack on one image: the searches that it takes, and the outcome that they add up to."""

from typing import Any

import numpy as np

from pixelaudit.attacks.base import Attack, L0Attack
from pixelaudit.core.classes import Classes
from pixelaudit.core.outcome import Example, Outcome, Status, StopReason
from pixelaudit.core.streams import stream, stream_key
from pixelaudit.oracle.search import Search, Subject


def searches_per_image(attack: Attack, classes: int) -> int:
    return classes - 1 if attack.target == "all" and not _has_one_search(attack) else 1


def _has_one_search(attack: Attack) -> bool:
    return attack.ignores_scores and attack.stops_at_success


class Task:
    """With `target=all` the searches come in waves of 1, 2, 4 and so on, nearest class first.

    A search often reaches other classes than its own, and those then need no search.
    """

    def __init__(
        self, attack: Attack, subject: Subject, classes: Classes, seed: int, smaller: Outcome | None
    ) -> None:
        """`smaller` is the same attack's outcome with a smaller budget, whose examples hold."""
        self._attack, self._subject, self._seed, self._smaller = attack, subject, seed, smaller
        self._searches: list[Search] = []
        self._under_way = 0
        self._shared: dict[str, Any] = {}
        self._target = self._chosen_target(classes)
        self._targets: list[int | None] = [self._target]
        self._examples: dict[int | None, Example] = {}
        if attack.target == "all" and not _has_one_search(attack):
            self._targets = np.argsort(-subject.logits, kind="stable")[1:].tolist()
        for example in smaller.examples if smaller else ():
            self._examples[example.prediction if attack.target == "all" else self._target] = example

    def next_wave(self) -> list[Search]:
        attack, subject = self._attack, self._subject
        left = [t for t in self._targets if t not in self._examples and t != subject.label]
        if any(search.failure for search in self._searches):
            return []
        takes_any_class = attack.target == "all" and attack.stops_at_success
        count = len(self._searches) + 1 if takes_any_class else len(left)
        reached = {subject.label, *(example.prediction for example in self._examples.values())}
        wave = [
            Search(
                subject,
                target,
                stream_key(self._seed, subject.sample.digest or "", f"{attack.name}/{target}"),
                reached if takes_any_class else None,
                # Searches that run side by side must not see each other's notes.
                dict(self._shared) if self._searches or count > 1 else self._shared,
            )
            for target in left[:count]
        ]
        self._targets, self._under_way = left[count:], len(wave)
        self._searches += wave
        return wave

    def note_end(self) -> bool:
        """Takes in that a search has ended, and says whether its whole wave has."""
        self._under_way -= 1
        if not self._under_way:
            for search in self._searches:
                self._examples = search.examples | self._examples
        return not self._under_way

    def outcome(self) -> Outcome:
        searches, norm = self._searches, self._attack.threat_model.norm
        status, reason = self._verdict()
        examples = self._examples.values() if status == Status.FOOLED else ()
        margins = [search.margin for search in searches]
        if self._smaller is not None and self._smaller.margin is not None:
            margins.append(self._smaller.margin)
        return Outcome(
            self._subject.sample,
            str(self._attack),
            status,
            queries=sum(search.queries for search in searches),
            gradients=sum(search.gradients for search in searches),
            target=self._target,
            margin=min(margins, default=None),
            reason=reason,
            examples=tuple(sorted(examples, key=lambda e: (getattr(e.size, norm), -e.confidence))),
            history=searches[-1].history if searches else (),
        )

    def _verdict(self) -> tuple[Status, str]:
        attack, searches = self._attack, self._searches
        is_sparse = isinstance(attack, L0Attack)
        if self._target == self._subject.label:
            return Status.SKIPPED, StopReason.OWN_TARGET
        if leads := [search.lead for search in searches if search.examples]:
            if min(leads) < attack.wanted_confidence:
                return Status.FOOLED, StopReason.LESS_CONFIDENT
            ran_on = is_sparse and not attack.stops_at_success
            return Status.FOOLED, (
                searches[-1].failure or searches[-1].reason
            ) if ran_on else StopReason.FOOLED
        if self._examples:
            return Status.FOOLED, StopReason.SMALLER_BUDGET
        if failure := max((search.failure for search in searches), default=""):
            return Status.ERROR, failure
        if any(search.was_too_large for search in searches):
            return Status.ERROR, StopReason.TOO_LARGE
        if any(search.saw_nan for search in searches):
            return Status.ERROR, StopReason.NAN_SCORES
        if any(search.has_responded for search in searches):
            return Status.NOT_FOUND, searches[-1].reason if is_sparse else StopReason.LAST_STEP
        if not is_sparse and any(search.gradients for search in searches):
            return Status.ERROR, StopReason.NO_GRADIENT
        return Status.NOT_FOUND, StopReason.NO_RESPONSE

    def _chosen_target(self, classes: Classes) -> int | None:
        target, subject = self._attack.target, self._subject
        if target is None or target == "all":
            return None
        if target != "random":
            return classes.index(target)
        # Not the attack's stream: attacks are only comparable if they share their targets.
        shared = stream(self._seed, subject.sample.digest or "", "target")
        return int(shared.choice(np.delete(np.arange(classes.count), subject.label)))
