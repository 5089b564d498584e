"""Lets a training job go on where it stopped."""

import io
import time
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from pixelaudit.core.differences import differences
from pixelaudit.core.errors import InputError, as_input_error
from pixelaudit.core.files import replacing
from pixelaudit.report.progress import ProgressDisplay

if TYPE_CHECKING:
    from pixelaudit.training.hardener import Hardener
    from pixelaudit.training.trainer import Trainer

_SECONDS_BETWEEN_SAVES = 30


class Checkpoint:
    """A file beside the weights that are to come. `job` is all that they depend on."""

    def __init__(
        self, weights: Path, job: Mapping[str, Any], stepper: "Trainer | Hardener"
    ) -> None:
        self.path = weights.with_name(f"{weights.name}.checkpoint")
        self._job, self._stepper, self.done = dict(job), stepper, 0
        if not self.path.exists():
            return
        with as_input_error(f"cannot read {self.path}", Exception, advice="delete it"):
            saved = torch.load(self.path, map_location="cpu", weights_only=True)
            changed, done, state = differences(saved["job"], job), saved["done"], saved["state"]
        if changed:
            raise InputError(
                f"{self.path} was begun with {', '.join(changed)}: "
                "delete it, or choose another --out"
            )
        stepper.network.load_state_dict(state["network"])
        stepper.optimisers.load(state["optimisers"])
        self.done = done

    def take_steps(self, display: ProgressDisplay, opening: str) -> None:
        """Those that are left."""
        display.say(opening)
        saved_at = time.monotonic()
        with display:
            while self.done < self._stepper.steps:
                loss = self._stepper.step(self.done)
                self.done += 1
                is_last = self.done == self._stepper.steps
                if is_last or time.monotonic() - saved_at >= _SECONDS_BETWEEN_SAVES:
                    self._save()
                    saved_at = time.monotonic()
                display.advance(1, remark=f"loss {loss:.2f}")

    def _save(self) -> None:
        content = io.BytesIO()
        network, optimisers = self._stepper.network, self._stepper.optimisers
        state = {"network": network.state_dict(), "optimisers": optimisers.states()}
        torch.save({"job": self._job, "done": self.done, "state": state}, content)
        with replacing(self.path) as draft:
            draft.write_bytes(content.getbuffer())
