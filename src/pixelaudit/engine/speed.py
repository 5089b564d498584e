"""Times a model as the searches will ask it, for an estimate of a run's time."""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from pixelaudit.attacks.base import Attack
from pixelaudit.core.arrays import Pixels
from pixelaudit.core.errors import ModelError
from pixelaudit.core.threat import L0
from pixelaudit.oracle.access import Access
from pixelaudit.oracle.criterion import Criterion
from pixelaudit.oracle.edits import Edits

_BATCHES, _LONG_ENOUGH = (2, 8, 32), 0.02
_GRADIENT_COST = 2.3  # in forward passes
# What a search spends besides the model: on an edit, on each value of a whole image, and on
# confirming and storing an outcome.
_EDIT_SECONDS, _VALUE_SECONDS, _OUTCOME_SECONDS = 1e-5, 3e-8, 1e-3


class Speed(NamedTuple):
    """Seconds for each, in full batches."""

    edit: float
    image: float

    def seconds(self, attack: Attack, queries: float, gradients: float) -> float:
        each = self.edit if isinstance(attack.threat_model, L0) else self.image
        return _OUTCOME_SECONDS + queries * each + (1 + gradients * _GRADIENT_COST) * self.image


def time_model(access: Access, attacks: Sequence[Attack], image: Pixels) -> Speed | None:
    values = 0 if access.device.type == "cuda" else image.size
    if not access.is_white_box:  # its queries may cost money, so none is spent on this
        seconds = access.model.seconds
        return Speed(seconds + _EDIT_SECONDS, seconds + values * _VALUE_SECONDS)
    images = torch.from_numpy(image[None]).to(access.device)
    slot = torch.zeros(1, dtype=torch.long, device=access.device)
    centre = image.shape[0] // 2 * image.shape[1] + image.shape[1] // 2

    def ask_whole(count: int) -> None:
        access.form_for(attacks[-1])(images.float().repeat(count, 1, 1, 1)).cpu()

    def ask_edits(count: int) -> None:
        edits = Edits.none(images, slot.repeat(count))
        edits = edits._replace(positions=edits.positions + centre, colours=255 - edits.colours)
        access.scorer.score(edits, Criterion(slot)).cpu()

    try:
        with access.evaluating(), torch.no_grad():
            whole = _seconds_each(ask_whole)
            edit = _seconds_each(ask_edits, scale=8) if access.evaluator == "cone" else whole
    except ModelError:  # the searches will meet the same failure, image by image
        return None
    return Speed(edit + _EDIT_SECONDS, whole + values * _VALUE_SECONDS)


def _seconds_each(ask: Callable[[int], None], scale: int = 1) -> float:
    """In batches that grow until one takes long enough to time. Each size is warmed up first."""
    for count in (size * scale for size in _BATCHES):
        ask(count)
        started = time.perf_counter()
        ask(count)
        if (seconds := time.perf_counter() - started) > _LONG_ENOUGH:
            break
    return seconds / count
