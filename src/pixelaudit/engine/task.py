"""One attack on one image: the searches that it takes, and the outcome that they add up to."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np

from pixelaudit.attacks.base import Attack
from pixelaudit.core.arrays import Ints
from pixelaudit.core.classes import Classes
from pixelaudit.core.outcome import Example, Outcome, Status, StopReason
from pixelaudit.core.streams import stream, stream_key
from pixelaudit.core.threat import L0
from pixelaudit.oracle.search import Search, Subject


def searches_per_image(attack: Attack, classes: int) -> int:
    return classes - 1 if attack.target == "all" and not _has_one_search(attack) else 1


def _has_one_search(attack: Attack) -> bool:
    return attack.ignores_scores and attack.stops_at_success


class Task:
    """Each stage makes a search for each target that is left.

    With `target=all` those come in waves of 1, 2, 4 and so on, nearest class first. A search often
    reaches other classes than its own, and those then need no search. If an untargeted search of
    several labels fails, a second wave has one for each label.
    """

    def __init__(
        self, attack: Attack, subject: Subject, classes: Classes, seed: int,
        earlier: Outcome | None, certified: float,
    ) -> None:  # fmt: skip
        """`earlier` is its outcome from the rounds before this one. `certified` is in pixels."""
        self.attack, self._subject, self._seed, self._earlier = attack, subject, seed, earlier
        self.searches: list[Search] = []
        self.by_stage: dict[str, list[Search]] = defaultdict(list)
        self.examples: dict[int | None, Example] = {}
        self.found_by = ""  # the name of the stage that last found an example
        self.is_covered = False  # the image resisted a larger budget
        self._target = self._chosen_target(classes)
        self._excuse = self._why_not_searched()
        threat = attack.threat_model
        # A pixel of a file reaches many of the model's, once it is resized or compressed.
        is_at_input = isinstance(threat, L0) and threat.upload is None
        self._is_certified = is_at_input and threat.radius <= certified
        # Under any other criterion, an example for one class says nothing of the others.
        self._shares_targets = subject.rule.is_argmax and not attack.required_confidence
        self._borrowed: tuple[StopReason, float | None] | None = None
        self._stage = attack
        self._hints: Ints | None = None
        self._targets: list[int | None] = []
        self._wave: list[Search] = []
        self._focuses: list[int] = []
        self._begun = self._under_way = 0
        self._shared: dict[str, Any] = {}
        for example in earlier.examples if earlier else ():
            self.examples[self._key(example)] = example

    @property
    def is_open(self) -> bool:
        """Whether another stage could add anything."""
        if self._excuse or self._is_certified or any(s.failure for s in self.searches):
            return False
        if self._earlier is not None and self._earlier.examples:  # only fewer pixels would
            return not self.found_by
        return len(self.examples) < (
            len(self._subject.rivals) if self.attack.target == "all" else 1
        )

    @property
    def has_resisted(self) -> bool:
        """It was searched in earnest, and nothing was found."""
        return self._verdict()[0] == Status.NOT_FOUND and not self.was_blind

    @property
    def was_blind(self) -> bool:
        return any(search.was_blind for search in self._wave if search.hints is None)

    @property
    def margin_left(self) -> float:
        """The closest that its searches came, as a share of the clean margin."""
        return min((search.margin_left for search in self.searches), default=np.inf)

    def borrow(self, examples: Iterable[Example], reason: StopReason, margin: float | None) -> None:
        """Takes those examples of another budget that this one allows, and lacks."""
        for example in examples:
            key = self._key(example)
            if key not in self.examples and self.attack.threat_model.admits(example.size):
                self.examples[key], self._borrowed = example, (reason, margin)

    def begin(self, stage: Attack, hints: Ints | None) -> None:
        self._stage, self._hints, self._begun, self._shared = stage, hints, 0, {}
        self._targets = [self._target]
        is_open_ended = stage.target is None and hints is None and not _has_one_search(stage)
        self._focuses = [*self._subject.labels_to_focus_on] if is_open_ended else []
        if stage.target == "all" and not (self._shares_targets and _has_one_search(stage)):
            self._targets = [*self._subject.rivals]

    def next_wave(self) -> list[Search]:
        """It is empty once the stage is over."""
        stage, subject = self._stage, self._subject
        is_all = stage.target == "all"
        left = [t for t in self._targets if not (is_all and t in self.examples)]
        left = [t for t in left if self._allowance(t) != 0]
        aims: list[tuple[int | None, int | None]] = [(target, None) for target in left]
        # A search for the smallest perturbation needs them all, whatever the first one finds.
        if not left or stage.threat_model.limit is None:
            aims += [(None, label) for label in self._focuses if self._allowance(None, label) != 0]
            self._focuses = []
        if not aims or not self.is_open:
            return []
        takes_any_class = is_all and stage.stops_at_success and self._shares_targets
        count = self._begun + 1 if takes_any_class else len(aims)
        reached = {subject.label, *(example.prediction for example in self.examples.values())}
        self._wave = [
            Search(
                subject,
                target,
                stream_key(
                    self._seed,
                    subject.sample.digest or "",
                    f"{stage.name}/{target if focus is None else focus}",
                ),
                reached if takes_any_class else None,
                # Searches that run side by side must not see each other's notes.
                dict(self._shared) if self._begun or count > 1 else self._shared,
                self._allowance(target, focus),
                self._hints,
                focus,
            )
            for target, focus in aims[:count]
        ]
        self._targets, self._under_way = left[count:], len(self._wave)
        self._begun += len(self._wave)
        self.searches += self._wave
        self.by_stage[stage.name] += self._wave
        return self._wave

    def note_end(self) -> bool:
        """Takes in that a search has ended, and says whether its whole wave has."""
        self._under_way -= 1
        if self._under_way:
            return False
        for search in sorted(self._wave, key=self._size_found)[::-1]:  # the first example stays
            if search.examples:
                self.examples |= search.examples
                self.found_by = self._stage.name
        return True

    def outcome(self, details: dict[str, Any]) -> Outcome:
        searches, norm = self.searches, self.attack.threat_model.norm
        status, reason = self._verdict()
        past: list[Search | Outcome] = [*searches, *filter(None, [self._earlier])]
        margins = [part.margin for part in past] + [self._borrowed and self._borrowed[1]]
        examples = sorted(
            self.examples.values(), key=lambda e: (getattr(e.size, norm), -e.confidence)
        )
        return Outcome(
            self._subject.sample,
            str(self.attack),
            status,
            queries=sum(part.queries for part in past),
            gradients=sum(part.gradients for part in past),
            target=self._target,
            margin=min((margin for margin in margins if margin is not None), default=None),
            reason=reason,
            examples=tuple(examples),
            history=searches[-1].history if searches else (),
            details=details
            | ({"held": self._labels_that_held()} if self._tries_each_label else {}),
        )

    def _size_found(self, search: Search) -> float:
        """It decides between the searches for each label, where the smallest is wanted."""
        example, threat = search.examples.get(None), self.attack.threat_model
        return getattr(example.size, threat.norm) if example and threat.limit is None else 0

    def _key(self, example: Example) -> int | None:
        return example.prediction if self.attack.target == "all" else self._target

    def _allowance(self, target: int | None, focus: int | None = None) -> int | None:
        """What is left of a cap that the user gave. It holds for all of the stages together."""
        if self.attack.queries is None:
            return None
        past: list[Search | Outcome] = [
            s for s in self.searches if s.target in (target, None) and s.focus == focus
        ]
        past += filter(None, [self._earlier])
        is_sparse = isinstance(self.attack.threat_model, L0)
        spent = sum(part.queries + (0 if is_sparse else part.gradients) for part in past)
        return max(self.attack.queries - spent, 0)

    def _verdict(self) -> tuple[Status, str]:
        searches, earlier = self.searches, self._earlier
        if self._excuse:
            return self._excuse
        if self.examples:
            return Status.FOOLED, self._why_fooled()
        if failure := max((search.failure for search in searches), default=""):
            return Status.ERROR, failure
        if any(search.was_too_large for search in searches):
            return Status.ERROR, StopReason.TOO_LARGE
        if any(search.saw_nan for search in searches):
            return Status.ERROR, StopReason.NAN_SCORES
        if self._is_certified:
            return Status.CERTIFIED, StopReason.HAS_CERTIFICATE
        if self.attack.certifies:
            return self._certificate()
        # The search was guided by a model that the service was seen not to follow.
        if any(search.was_overruled for search in searches):
            return Status.INCONCLUSIVE, StopReason.OVERRULED
        if self._tries_each_label:
            if self._subject.rule.errors(self._subject.logits, self._subject.sample).max() > 0:
                return Status.ALREADY_WRONG, ""
            if len(self._labels_that_held()) < len(self._subject.rivals):
                return Status.INCONCLUSIVE, StopReason.NO_RESPONSE
        if earlier is not None:
            return earlier.status, earlier.reason
        if self.is_covered:
            return Status.NOT_FOUND, StopReason.RESISTED_MORE
        if self._has_learnt(searches):
            is_sparse = isinstance(self.attack.threat_model, L0)
            return Status.NOT_FOUND, searches[-1].reason if is_sparse else StopReason.LAST_STEP
        has_no_gradient = all(search.gradients and not search.queries for search in searches)
        reason = StopReason.NO_GRADIENT if has_no_gradient else StopReason.NO_RESPONSE
        return Status.INCONCLUSIVE, reason

    def _certificate(self) -> tuple[Status, str]:
        [search] = self.searches
        if search.reason in (StopReason.EVERY_VIEW, StopReason.EVERY_VALUE):
            return Status.CERTIFIED, search.reason
        is_exhaustive = self._stage.ignores_scores
        return Status.NOT_FOUND if is_exhaustive else Status.UNCERTIFIED, search.reason

    @property
    def _tries_each_label(self) -> bool:
        return self._subject.rule.is_multi_label and self.attack.target == "all"

    def _labels_that_held(self) -> list[int]:
        """Those that were searched in earnest, and not turned."""
        if any(search.failure for search in self.searches):
            return []
        before = self._earlier.details["held"] if self._earlier else []
        held = []
        for label in (label for label in self._subject.rivals if label not in self.examples):
            own = [search for search in self.searches if search.target == label]
            is_spoilt = any(s.saw_nan or s.was_overruled or s.was_too_large for s in own)
            if not is_spoilt and (self.is_covered or label in before or self._has_learnt(own)):
                held.append(label)
        return held

    def _has_learnt(self, searches: Iterable[Search]) -> bool:
        """A few known pixels are no search. Trying every corner needs no guidance."""
        is_exhaustive = self.attack.ignores_scores
        return any(
            search.has_learnt or (is_exhaustive and search.reason == StopReason.TRIED_ALL)
            for search in searches
            if search.hints is None
        )

    def _why_fooled(self) -> str:
        attack, searches = self.attack, self.searches
        if leads := [search.lead for search in searches if search.examples]:
            if min(leads) < attack.wanted_confidence:
                return StopReason.LESS_CONFIDENT
            if isinstance(attack.threat_model, L0) and not self._stage.stops_at_success:
                return searches[-1].failure or searches[-1].reason
            return StopReason.FOOLED
        if self._borrowed is not None:
            return self._borrowed[0]
        assert self._earlier is not None
        return self._earlier.reason

    def _chosen_target(self, classes: Classes) -> int | None:
        target, subject = self.attack.target, self._subject
        if target is None or target == "all":
            return None
        if target == "given":
            return int(subject.sample.details["target"])
        if target == "least-likely":
            return subject.rivals[-1]
        if target != "random":
            return classes.index(target)
        # Not the attack's stream: attacks are only comparable if they share their targets.
        shared = stream(self._seed, subject.sample.digest or "", "target")
        return int(shared.choice(sorted(subject.rivals)))

    def _why_not_searched(self) -> tuple[Status, str] | None:
        subject, target = self._subject, self._target
        if not subject.rule.is_multi_label:
            return (Status.SKIPPED, StopReason.OWN_TARGET) if target == subject.label else None
        errors = subject.rule.errors(subject.logits, subject.sample)
        if target is not None and not subject.rule.signs(subject.sample)[target]:
            return Status.SKIPPED, StopReason.NOT_WATCHED
        worst = errors.max() if target is None else errors[target]
        return (Status.ALREADY_WRONG, "") if worst > 0 and self.attack.target != "all" else None
