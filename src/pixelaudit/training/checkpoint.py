"""Lets a training job go on where it stopped."""

import io
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

import torch

from pixelaudit.core.differences import differences
from pixelaudit.core.errors import InputError, one_line
from pixelaudit.core.files import replacing

_SECONDS_BETWEEN_SAVES = 30


class Stepper(Protocol):
    steps: int

    def step(self, number: int) -> float: ...
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class Checkpoint:
    """A file beside the weights that are to come. `job` is all that they depend on."""

    def __init__(self, weights: Path, job: Mapping[str, Any], stepper: Stepper) -> None:
        self.path = weights.with_name(f"{weights.name}.checkpoint")
        self._job, self._stepper, self.done = dict(job), stepper, 0
        if not self.path.exists():
            return
        try:
            saved = torch.load(self.path, map_location="cpu", weights_only=True)
            changed, done, state = differences(saved["job"], job), saved["done"], saved["state"]
        except Exception as error:
            raise InputError(f"cannot read {self.path} ({one_line(error)}): delete it") from error
        if changed:
            raise InputError(
                f"{self.path} was begun with {', '.join(changed)}: "
                "delete it, or choose another --out"
            )
        stepper.load_state_dict(state)
        self.done = done

    def steps(self) -> Iterator[float]:
        """Takes the steps that are left, and yields the loss of each."""
        saved_at = time.monotonic()
        while self.done < self._stepper.steps:
            loss = self._stepper.step(self.done)
            self.done += 1
            is_last = self.done == self._stepper.steps
            if is_last or time.monotonic() - saved_at >= _SECONDS_BETWEEN_SAVES:
                self._save()
                saved_at = time.monotonic()
            yield loss

    def _save(self) -> None:
        content = io.BytesIO()
        state = self._stepper.state_dict()
        torch.save({"job": self._job, "done": self.done, "state": state}, content)
        with replacing(self.path) as draft:
            draft.write_bytes(content.getbuffer())
