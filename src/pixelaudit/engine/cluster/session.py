"""Starts or joins a Ray cluster, and keeps it from talking to anyone else."""

import logging
import os
import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch
from urllib.parse import urlsplit

from pixelaudit.core.errors import InputError, one_line

_SECONDS_TO_REACH = 10


@contextmanager
def private_cluster() -> Iterator[None]:
    """Nodes that are started in here listen on the loopback alone, and report nothing."""
    settings = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    with patch.dict(os.environ, settings | dict(os.environ)):
        from ray._private import node, ray_constants

        is_open = os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] != "0"
        # With both switched off, Ray's dashboard process still asks the cloud's metadata service.
        with (
            patch.object(node.Node, "start_api_server"),
            patch.object(ray_constants, "ENABLE_RAY_CLUSTER", is_open),
        ):
            yield


@contextmanager
def connected(address: str) -> Iterator[None]:
    """A connection that the caller has made with `ray.init` is used, and left open."""
    with patch.dict(os.environ, {"RAY_USAGE_STATS_ENABLED": "0", **os.environ}):
        import ray

        if ray.is_initialized():
            yield
            return
        try:
            _connect(address)
            yield
        finally:
            ray.shutdown()


def _connect(address: str) -> None:
    import ray

    on_stop = signal.getsignal(signal.SIGTERM)
    quiet = {"logging_level": logging.ERROR, "log_to_driver": False}
    try:
        if address == "local":
            with private_cluster():
                ray.init("local", include_dashboard=False, **quiet)
            return
        if address != "auto":
            # Ray itself would try a wrong address for many minutes.
            place = urlsplit(address if "://" in address else f"//{address}")
            if not place.hostname or not place.port:
                raise ValueError("give local, auto, HOST:PORT or ray://HOST:PORT")
            socket.create_connection((place.hostname, place.port), _SECONDS_TO_REACH).close()
        ray.init(address, **quiet)
    except Exception as error:
        raise InputError(f"cannot use Ray at {address} ({one_line(error)})") from error
    finally:
        if signal.getsignal(signal.SIGTERM) != on_stop:  # Ray's own would skip the partial report
            signal.signal(signal.SIGTERM, on_stop)
