"""A worker as Ray runs it. It answers every second, so that little is lost if it dies."""

import os
from concurrent.futures import ThreadPoolExecutor, wait
from queue import SimpleQueue

from pixelaudit import __version__
from pixelaudit.core.errors import InputError
from pixelaudit.engine.cluster.parcel import unpack
from pixelaudit.engine.plan import Plan
from pixelaudit.engine.worker import Progress, Shard, Worker

_SECONDS_BETWEEN_REPLIES = 1


class Actor:
    def start(self, parcel: bytes, device: str, version: str) -> Plan:
        if version != __version__:
            raise InputError(f"a Ray worker has pixelaudit {__version__}, and this is {version}")
        os.environ["KERAS_BACKEND"] = "torch"  # as when a Keras file is loaded
        self._thread = ThreadPoolExecutor(1)
        self._news: SimpleQueue[Progress] = SimpleQueue()
        self._worker = self._thread.submit(lambda: Worker(unpack(parcel, device))).result()
        return self._worker.plan

    def take(self, shard: Shard) -> tuple[Progress, bool]:
        self._work = self._thread.submit(self._worker.run, iter([shard]), self._news.put)
        return self.go_on()

    def go_on(self) -> tuple[Progress, bool]:
        """What has finished since the last reply, and whether it is ready for another shard."""
        is_ready = bool(wait([self._work], _SECONDS_BETWEEN_REPLIES).done)
        news = [Progress([]), *(self._news.get() for _ in range(self._news.qsize()))]
        if is_ready:
            self._work.result()
        finished = [outcome for progress in news for outcome in progress.finished]
        images, seconds = sum(p.timed_images for p in news), sum(p.timed_seconds for p in news)
        return Progress(finished, news[-1].under_way, images, seconds), is_ready
