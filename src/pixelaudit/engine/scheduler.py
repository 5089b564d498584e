"""Keeps many searches going at once, so that their small asks make full batches."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from pixelaudit.attacks.base import PixelAttack, Step
from pixelaudit.core.asks import Ask, Request, SlopeAt
from pixelaudit.core.edits import Candidates
from pixelaudit.core.errors import ModelError
from pixelaudit.core.outcome import Outcome
from pixelaudit.engine.evaluators import Scoring
from pixelaudit.engine.failures import Watch
from pixelaudit.engine.job import Job
from pixelaudit.engine.subjects import Subject
from pixelaudit.models import Model

# More waiting candidates than this many batches only delay results.
_BATCHES_PER_ROUND = 16


@dataclass(frozen=True)
class Round:
    finished: list[Outcome]
    under_way: float = 0  # the running searches, each as the share of its budget that is spent


@dataclass
class _Running:
    job: Job
    steps: Step[Outcome]
    ask: Ask

    @property
    def size(self) -> int:
        return len(self.ask) if isinstance(self.ask, Candidates) else 1


class Scheduler:
    """Each round answers the ask of every running search."""

    def __init__(self, model: Model, scoring: Scoring, watch: Watch, seed: int) -> None:
        self._model, self._scoring, self._watch, self._seed = model, scoring, watch, seed
        self._running: dict[int, _Running] = {}
        self._free = list(reversed(range(scoring.evaluator.slots)))
        self._finished: list[Outcome] = []
        self._room = _BATCHES_PER_ROUND * scoring.evaluator.batch_size

    def admit(self, subject: Subject, attack: PixelAttack) -> Iterator[Round]:
        """Plays rounds until there is room for this search, and starts it."""
        while not self._free or self._room <= 0:
            yield self._round()
        job = Job(self._model, attack, subject, self._seed)
        self._advance(self._free.pop(), job, job.run(), None)

    def drain(self) -> Iterator[Round]:
        while self._running or self._finished:
            yield self._round()

    def _round(self) -> Round:
        for slot, answer in self._answers().items():
            state = self._running[slot]
            self._room += state.size
            self._advance(slot, state.job, state.steps, answer)
        finished, self._finished = self._finished, []
        return Round(finished, sum(state.job.share_spent for state in self._running.values()))

    def _advance(self, slot: int, job: Job, steps: Step[Outcome], answer: Any) -> None:
        try:
            ask = steps.throw(answer) if isinstance(answer, ModelError) else steps.send(answer)
        except StopIteration as stop:
            self._finished.append(stop.value)
        except ModelError as error:
            self._finished.append(job.failure(error))
            self._watch.note_failure()
        else:
            self._running[slot] = _Running(job, steps, ask)
            self._room -= self._running[slot].size
            return
        self._running.pop(slot, None)
        self._free.append(slot)

    def _answers(self) -> dict[int, Any]:
        requests, slopes = {}, {}
        for slot, state in self._running.items():
            subject = state.job.subject
            if isinstance(state.ask, SlopeAt):
                slopes[slot] = subject.clean, state.ask
            else:
                goal = state.job.goal
                requests[slot] = Request(slot, subject.clean, subject.logits, state.ask, goal)
        scores = self._watch.ask(self._scoring.evaluator.score, list(requests.values()))
        answers: dict[int, Any] = dict(zip(requests, scores, strict=True))
        if slopes:
            assert self._scoring.slopes is not None
            found = self._watch.ask(self._scoring.slopes, list(slopes.values()))
            answers.update(zip(slopes, found, strict=True))
        return answers
