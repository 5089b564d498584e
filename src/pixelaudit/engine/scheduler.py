"""Keeps many searches going at once, so that their small asks make full batches."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from pixelaudit.attacks.base import PixelAttack, Step
from pixelaudit.core.asks import Ask, Request, SlopeAt
from pixelaudit.core.edits import Candidates
from pixelaudit.core.outcome import Outcome
from pixelaudit.engine.evaluators import Scoring
from pixelaudit.engine.job import Job, Subject
from pixelaudit.engine.subjects import Unattacked
from pixelaudit.models import Model

# More waiting candidates than this many batches only delay results.
_BATCHES_PER_ROUND = 16
_MAX_OUTCOMES_PER_ROUND = 256


@dataclass
class _Running:
    job: Job
    steps: Step[Outcome]
    ask: Ask


@dataclass(frozen=True)
class Round:
    finished: list[Outcome]
    under_way: float = 0  # the running searches, each as the share of its budget that is spent


def run_rounds(
    model: Model,
    scoring: Scoring,
    attacks: Sequence[PixelAttack],
    subjects: Iterable[Subject | Unattacked],
    seed: int,
) -> Iterator[Round]:
    """Each round admits searches to the free slots, and then answers every one's ask."""
    waiting = ((subject, attack) for subject in subjects for attack in attacks)
    running: dict[int, _Running] = {}
    free = list(reversed(range(scoring.evaluator.slots)))
    finished: list[Outcome] = []

    def advance(slot: int, job: Job, steps: Step[Outcome], answer: Any) -> None:
        try:
            running[slot] = _Running(job, steps, steps.send(answer))
        except StopIteration as stop:
            finished.append(stop.value)
            running.pop(slot, None)
            free.append(slot)

    def size(ask: Ask) -> int:
        return len(ask) if isinstance(ask, Candidates) else 1

    while True:
        room = _BATCHES_PER_ROUND * scoring.evaluator.batch_size
        room -= sum(size(state.ask) for state in running.values())
        while free and room > 0 and len(finished) < _MAX_OUTCOMES_PER_ROUND:
            if (pair := next(waiting, None)) is None:
                break
            subject, attack = pair
            if isinstance(subject, Unattacked):
                finished.append(subject.outcome(str(attack)))
                continue
            slot, job = free.pop(), Job(model, attack, subject, seed)
            advance(slot, job, job.run(), None)
            room -= size(running[slot].ask) if slot in running else 0
        if not running and not finished:
            return

        for slot, answer in _answers(scoring, running).items():
            advance(slot, running[slot].job, running[slot].steps, answer)
        yield Round(finished, sum(state.job.share_spent for state in running.values()))
        finished = []


def _answers(scoring: Scoring, running: dict[int, _Running]) -> dict[int, Any]:
    requests, slopes = [], {}
    for slot, state in running.items():
        clean = state.job.subject.clean
        if isinstance(state.ask, SlopeAt):
            slopes[slot] = clean, state.ask
        else:
            requests.append(
                Request(slot, clean, state.job.subject.logits, state.ask, state.job.goal)
            )
    answers: dict[int, Any] = {}
    if requests:
        answers.update(
            zip((r.slot for r in requests), scoring.evaluator.score(requests), strict=True)
        )
    if slopes:
        assert scoring.slopes is not None
        answers.update(zip(slopes, scoring.slopes(list(slopes.values())), strict=True))
    return answers
