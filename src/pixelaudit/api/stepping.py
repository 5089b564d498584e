"""Takes the steps that a training job has left, and shows its progress."""

from pixelaudit.report.progress import ProgressDisplay
from pixelaudit.training.checkpoint import Checkpoint


def take_steps(checkpoint: Checkpoint, steps: int, progress: bool, opening: str) -> None:
    display = ProgressDisplay(steps, progress, checkpoint.done)
    display.say(opening)
    with display:
        for loss in checkpoint.steps():
            display.update(checkpoint.done, remark=f"loss {loss:.2f}")
