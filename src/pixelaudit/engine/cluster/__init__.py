"""Runs on many machines, through Ray. It is imported only when a run asks for it."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass

from pixelaudit.core.errors import InputError, require_extra, require_whole
from pixelaudit.engine.cluster.session import connected
from pixelaudit.engine.plan import Config
from pixelaudit.engine.worker import Executor

_MOST_WORKERS = 10_000


@dataclass(frozen=True)
class Cluster:
    address: str
    workers: int | None

    @classmethod
    def asked_for(cls, address: str | None, workers: int | None) -> "Cluster | None":
        if address is None:
            if workers is not None:
                raise InputError("workers are Ray's: add --ray local, or --ray ADDRESS")
            return None
        if not isinstance(address, str) or not address:
            raise InputError(f"ray is 'local' or a cluster's address, not {address!r}")
        if workers is not None and require_whole("workers", workers) > _MOST_WORKERS:
            raise InputError(f"{workers:,} workers are past the limit of {_MOST_WORKERS:,}")
        require_extra("ray", "ray")
        return cls(address, workers)

    @contextmanager
    def executor(self, config: Config) -> Iterator[Executor]:
        if config.model.provenance.is_served:
            raise InputError("a served model does its work on its server: drop --ray")
        with connected(self.address):
            from pixelaudit.engine.cluster.executor import RayExecutor

            with closing(RayExecutor(config, self.workers)) as executor:
                executor.start()
                yield executor
