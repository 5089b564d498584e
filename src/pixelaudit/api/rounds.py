"""Takes a run through its rounds: stores what the workers finish, and shows the progress."""

import time

from pixelaudit.attacks.base import Round
from pixelaudit.core.outcome import Status
from pixelaudit.core.text import counted, duration
from pixelaudit.engine.forecast import Forecast
from pixelaudit.engine.work_queue import Work, WorkQueue
from pixelaudit.engine.worker import Executor, Progress
from pixelaudit.report.progress import ProgressDisplay
from pixelaudit.store import RunReader
from pixelaudit.store.writer import RunWriter

_DONE = {Round.FIRST: "done", Round.SPOT_CHECK: "spot-checked", Round.FOLLOW_UP: "followed up"}


def run_rounds(
    executor: Executor, queue: WorkQueue, writer: RunWriter, run: RunReader, is_shown: bool,
    since: float,
) -> None:  # fmt: skip
    """`since` is when the run would have begun, had it never been stopped."""
    plan, fooled = executor.plan, run.count_outcomes(Status.FOOLED)
    rounds = {stage.round for attack in plan.attacks for stage in attack.stages(plan.model)}

    def do(work: Work, display: ProgressDisplay, forecast: Forecast) -> None:
        finished = work.done

        def store(progress: Progress) -> None:
            nonlocal finished, fooled
            if outcomes := progress.finished:
                spent = time.perf_counter() - since
                writer.add(outcomes, queue.pictures_for(outcomes), spent=spent)
            finished += len(outcomes)
            fooled += sum(any(e.path is None for e in o.examples) for o in outcomes)
            forecast.note(progress)
            remark = f"{fooled:,} fooled"
            display.update(finished, progress.under_way, remark, forecast.seconds_left())

        with display:
            executor.run(work.shards, store)

    for round in sorted(rounds):
        if not (work := queue.work(round)).images:
            continue
        forecast = Forecast(plan, run.info, round, work.images, executor.workers, work.better)
        display = ProgressDisplay(work.total, is_shown, what=_DONE[round])
        left = forecast.seconds_left()
        if round == Round.FIRST and left is not None:
            display.say(
                f"By the model's speed, this should take roughly {duration(left)}. That can be out "
                "by a factor of three, until the first images have been timed."
            )
        if round == Round.FOLLOW_UP and work.better:
            display.say(
                f"In a spot check, {' and '.join(sorted(work.better))} did better than the first "
                f"search, and so now goes on to the {counted(work.images, 'image')} still standing."
            )
        do(work, display, forecast)
    writer.finish()
