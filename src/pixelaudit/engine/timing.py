"""How long a run will take: guessed from the model's speed at first, and then measured."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

import torch

from pixelaudit.attacks.base import Attack, ModelTraits, Round
from pixelaudit.core.arrays import Pixels
from pixelaudit.core.errors import ModelError
from pixelaudit.core.threat import L0
from pixelaudit.engine.escalation import families, steps_of
from pixelaudit.engine.task import searches_per_image
from pixelaudit.oracle.access import Access
from pixelaudit.oracle.criterion import Criterion
from pixelaudit.oracle.edits import Edits

_BATCHES, _LONG_ENOUGH = (2, 8, 32, 128), 0.02
_GRADIENT_COST = 2.3  # in forward passes
_SEARCH_SECONDS = 2e-5  # that a search spends on each query, besides the model
# The later rounds of an ordinary model, as a share of the first.
_LATER_ROUNDS = 0.15


def usual_seconds(
    access: Access, attacks: Sequence[Attack], model: ModelTraits, image: Pixels
) -> float:
    """For one image. A family takes about as long as one of its budgets."""
    assert access.model.classes is not None
    images = torch.from_numpy(image[None]).to(access.device)
    slot = torch.zeros(1, dtype=torch.long, device=access.device)
    seconds: dict[bool, float] = {}

    def ask(attack: Attack, count: int) -> None:
        if not isinstance(attack.threat_model, L0):
            access.form_for(attack)(images.float().expand(count, -1, -1, -1)).cpu()
            return
        edits = Edits.none(images, slot.expand(count))
        centre = edits.positions + image.shape[0] // 2 * image.shape[1] + image.shape[1] // 2
        edits = edits._replace(positions=centre, colours=255 - edits.colours)
        access.scorer.score(edits, Criterion(slot)).cpu()

    total = 0.0
    with access.evaluating(), torch.no_grad(), suppress(ModelError):
        for family in families(attacks):
            steps = steps_of(family[-1:], model, Round.FIRST)
            attack = next(stage.attack for _, stage in steps if stage.when == "always")
            if (is_sparse := isinstance(attack.threat_model, L0)) not in seconds:
                seconds[is_sparse] = _seconds_each(partial(ask, attack)) + _SEARCH_SECONDS
            cost = _GRADIENT_COST if attack.counts_gradients else 1
            searches = searches_per_image(attack, access.model.classes.count)
            total += searches * attack.usual_queries(image.shape) * cost * seconds[is_sparse]
    return total


def _seconds_each(ask: Callable[[int], None]) -> float:
    """In batches that grow until one takes long enough to time. The first call warms up."""
    ask(1)
    for count in _BATCHES:
        started = time.perf_counter()
        ask(count)
        if (seconds := time.perf_counter() - started) > _LONG_ENOUGH:
            break
    return seconds / count


class Forecast:
    """Images differ a hundredfold in cost, and the easy ones end first.

    So the pace comes only from shards that have had every attack to its end.
    """

    def __init__(self, images: int, workers: int, guess: float, has_later_rounds: bool) -> None:
        """`guess` is the seconds for an image until a shard has been timed, or 0."""
        self._images, self._workers, self._guess = images, workers, guess
        self._afterwards = _LATER_ROUNDS * images if has_later_rounds else 0
        self._timed_images, self._timed_seconds, self._last_end = 0, 0.0, time.monotonic()

    def note(self, images: int, seconds: float) -> None:
        if images:
            self._timed_images += images
            self._timed_seconds += seconds
            self._last_end = time.monotonic()

    def seconds_left(self) -> float | None:
        """None if there is nothing to go by."""
        pace = self._timed_seconds / self._timed_images if self._timed_images else self._guess
        if not pace:
            return None
        left = (self._images - self._timed_images + self._afterwards) * pace / self._workers
        since = time.monotonic() - self._last_end
        # A shard that overruns shows that the pace is wrong, and is not about to end.
        return max(left - since, since / 4)
