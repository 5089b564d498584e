"""How long a round will take: guessed from the model's speed at first, and then measured."""

import math
import time
from collections.abc import Collection

from pixelaudit.attacks.base import Round
from pixelaudit.engine.escalation import families, steps_of
from pixelaudit.engine.plan import Plan
from pixelaudit.engine.task import searches_per_image
from pixelaudit.engine.worker import Progress
from pixelaudit.store import RunInfo

# The later rounds of an ordinary model, as a share of the first.
_LATER_ROUNDS = 0.2
# A call to the oracle costs this much whatever its batch. An Lp search makes one for each query.
_CALL_SECONDS = 1e-3


class Forecast:
    """Images differ a hundredfold in cost, and the easy ones end first.

    So the pace comes only from shards that have had every attack to its end. What the model's speed
    explains of their time is a cost for each image, and the rest is one for each shard.
    """

    def __init__(
        self, plan: Plan, info: RunInfo, round: Round, images: int, workers: int,
        better: Collection[str],
    ) -> None:  # fmt: skip
        """`better` names the searches that outdid the first round."""
        self._plan, self._images, self._workers = plan, images, workers
        self._attacks = {str(attack): attack for attack in plan.attacks}
        self._is_first = round == Round.FIRST
        has_later = self._is_first and any(a.escalates for a in plan.attacks)
        self._afterwards = _LATER_ROUNDS * images if has_later else 0
        self._per_image = self._per_shard = 0.0
        self._guess(info, round, better)
        self._timed_images, self._explained, self._last_end = 0, 0.0, time.monotonic()
        self._unbooked = 0.0  # what the speed explains of the shards under way

    def note(self, progress: Progress) -> None:
        if self._is_first and (speed := self._plan.speed):
            self._unbooked += sum(
                speed.seconds(self._attacks[o.attack], o.queries, o.gradients)
                for o in progress.finished
            )
        if progress.timed_images:
            explained = min(self._unbooked or math.inf, progress.timed_seconds)
            self._unbooked = 0
            self._timed_images += progress.timed_images
            self._explained += explained
            self._per_image = self._explained / self._timed_images
            shards = math.ceil(progress.timed_images / self._plan.shard_size)
            self._per_shard = (progress.timed_seconds - explained) / shards
            self._last_end = time.monotonic()

    def seconds_left(self) -> float | None:
        """None if there is nothing to go by."""
        if not self._per_image:
            return None
        images = self._images - self._timed_images
        left = (images + self._afterwards) * self._per_image
        left += math.ceil(images / self._plan.shard_size) * self._per_shard
        since = time.monotonic() - self._last_end
        # A shard that overruns shows that the pace is wrong, and is not about to end.
        return max(left / self._workers - since, since / 4)

    def _guess(self, info: RunInfo, round: Round, better: Collection[str]) -> None:
        """A family takes about as long as one of its budgets."""
        if (speed := self._plan.speed) is None:
            return
        for family in families(self._plan.attacks):
            for _, stage in steps_of(family[-1:], self._plan.model, round, better):
                is_hinted = stage.when == "hinted" and not self._is_first
                if is_hinted or (stage.when == "always" and stage.near is None):
                    attack = stage.attack
                    usual = attack.usual_queries(tuple(info.size))
                    cost = (0, usual) if attack.counts_gradients else (usual, 0)
                    searches = searches_per_image(attack, info.classes)
                    self._per_image += searches * speed.seconds(attack, *cost)
                    if not attack.edits_one_pixel:
                        self._per_shard += len(family) * usual * _CALL_SECONDS
