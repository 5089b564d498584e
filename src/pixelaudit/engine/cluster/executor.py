"""Keeps Ray's actors fed with shards, and replaces those that die."""

import logging
from collections.abc import Iterator
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from pixelaudit import __version__
from pixelaudit.core.errors import InputError, ModelError, one_line
from pixelaudit.engine.cluster.actor import Actor
from pixelaudit.engine.cluster.in_flight import InFlight
from pixelaudit.engine.cluster.parcel import can_use_gpu, pack
from pixelaudit.engine.plan import Config, Plan
from pixelaudit.engine.worker import Progress, Report, Shard
from pixelaudit.oracle.failures import ModelDownError

_FAILED_STARTS_EACH, _SECONDS_TO_SAY_SO = 3, 60
# In a row, beyond one of each worker. Finding the image that kills them takes fewer.
_MOST_DEATHS = 20
_LOG = logging.getLogger("pixelaudit")


class RayExecutor:
    """Each actor has one call under way. No disk is shared: images and examples travel in them."""

    plan: Plan

    def __init__(self, config: Config, workers: int | None) -> None:
        resources = ray.cluster_resources()
        gpus = int(resources.get("GPU", 0)) if can_use_gpu(config) else 0
        if not gpus and config.model.wanted_device.startswith("cuda"):
            raise InputError("the Ray cluster has no GPU: drop --device")
        self.workers = workers or gpus or int(resources.get("CPU", 0))
        if not self.workers:
            raise InputError("the Ray cluster has no CPUs: give --workers, to wait for it to grow")
        self._kind = ray.remote(num_cpus=1, num_gpus=min(gpus, 1))(Actor)
        self._job = ray.put(pack(config)), "cuda" if gpus else "cpu", __version__
        self._calls: dict[Any, Any] = {}  # the actor of each
        self._idle: list[Any] = []
        self._under_way: dict[Any, float] = {}  # for each actor that has started
        self._failed_starts = self._deaths = 0

    def start(self) -> None:
        """Returns once one actor has loaded the model. The others join in when they have."""
        for _ in range(self.workers):
            self._hire()
        while not self._idle:
            self._next_reply()

    def run(self, shards: Iterator[Shard], report: Report) -> None:
        in_flight = InFlight(shards, list(map(str, self.plan.attacks)))
        self._feed(in_flight)
        while not in_flight.is_empty:
            actor, turn = self._next_reply()
            finished = in_flight.reassign(actor) if turn is None else turn.finished
            if turn is not None and finished:
                in_flight.note_finished(actor, finished)
                self._deaths = 0
            self._feed(in_flight)
            turn = turn or Progress([])
            report(turn._replace(finished=finished, under_way=sum(self._under_way.values())))

    def close(self) -> None:
        for actor in [*self._calls.values(), *self._idle]:
            ray.kill(actor)

    def _hire(self) -> None:
        actor = self._kind.remote()
        self._calls[actor.start.remote(*self._job)] = actor

    def _feed(self, in_flight: InFlight) -> None:
        for actor in list(self._idle):
            if shard := in_flight.assign(actor):
                self._calls[actor.take.remote(shard)] = actor
                self._idle.remove(actor)

    def _next_reply(self) -> tuple[Any, Progress | None]:
        """An actor, and what it has finished: None if it died."""
        while not (ready := ray.wait(list(self._calls), timeout=_SECONDS_TO_SAY_SO)[0]):
            if not self._under_way:
                _LOG.warning("Waiting for a Ray worker to start.")
        actor = self._calls.pop(call := ready[0])
        try:
            reply = ray.get(call)
        except RayError as error:
            ray.kill(actor)
            self._replace(actor, error)
            return actor, None
        if isinstance(reply, Plan):
            self.plan, self._failed_starts = getattr(self, "plan", reply), 0
            reply = Progress([]), True
        turn, is_ready = reply
        self._under_way[actor] = turn.under_way
        if is_ready:
            self._idle.append(actor)
        else:
            self._calls[actor.go_on.remote()] = actor
        return actor, turn

    def _replace(self, actor: Any, error: RayError) -> None:
        if isinstance(error, RayTaskError):
            # It is alive, and raised what a local run would have raised.
            is_ours = isinstance(error.cause, InputError | ModelError | ModelDownError)
            raise error.cause if is_ours else error from None
        if self._under_way.pop(actor, None) is None:
            self._failed_starts += 1
        if self._failed_starts >= _FAILED_STARTS_EACH * self.workers:
            raise InputError(f"Ray's workers keep dying as they start ({one_line(error, 600)})")
        self._deaths += 1
        if self._deaths > _MOST_DEATHS + self.workers:
            raise ModelDownError(f"Ray's workers keep dying ({one_line(error, 600)})")
        _LOG.warning("A Ray worker died, and its work goes to another (%s).", one_line(error))
        self._hire()
