"""A worker as Ray runs it. It answers every second, so that little is lost if it dies."""

import os
import time
from collections.abc import Iterator
from itertools import chain

from pixelaudit import __version__
from pixelaudit.core.errors import InputError
from pixelaudit.engine.cluster.parcel import unpack
from pixelaudit.engine.plan import Outline
from pixelaudit.engine.scheduler import Round
from pixelaudit.engine.worker import Shard, Worker

_SECONDS_BETWEEN_REPLIES = 1


class Actor:
    def start(self, parcel: bytes, device: str, version: str) -> Outline:
        if version != __version__:
            raise InputError(f"a Ray worker has pixelaudit {__version__}, and this is {version}")
        os.environ["KERAS_BACKEND"] = "torch"  # as when a Keras file is loaded
        self._worker = Worker(unpack(parcel, device))
        self._rounds: Iterator[Round] = iter(())
        return self._worker.outline

    def take(self, shard: Shard) -> tuple[Round, bool]:
        self._rounds = self._worker.take(shard)
        return self.go_on()

    def finish(self) -> tuple[Round, bool]:
        self._rounds = self._worker.finish()
        return self.go_on()

    def go_on(self) -> tuple[Round, bool]:
        """What has finished since the last reply, and whether it is ready for another shard."""
        due, turns = time.monotonic() + _SECONDS_BETWEEN_REPLIES, [Round([])]
        is_ready = True
        for turn in self._rounds:
            turns.append(turn)
            if time.monotonic() >= due:
                is_ready = False
                break
        finished = list(chain.from_iterable(turn.finished for turn in turns))
        return Round(finished, turns[-1].under_way), is_ready
