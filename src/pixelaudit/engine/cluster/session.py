"""Starts or joins a Ray cluster, and keeps it from talking to anyone else."""

import logging
import os
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from ipaddress import ip_address
from urllib.parse import urlsplit

from pixelaudit.core.environment import environment
from pixelaudit.core.errors import InputError, one_line

_SECONDS_TO_REACH = 10
# Despite its name, 0 keeps Ray to the loopback on every system. Ray reads it when it is imported.
_OPEN_TO_NETWORK = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"
# Even with reports off, Ray asks the cloud's metadata service. A proxy without a host makes that
# request fail before it is sent.
_NO_HTTP = {"http_proxy": "http://", "no_proxy": "127.0.0.1,localhost"}


@contextmanager
def private_cluster() -> Iterator[None]:
    """Nodes that are started in here listen on the loopback alone, and contact nothing."""
    is_open = os.environ.get(_OPEN_TO_NETWORK, "0")
    with environment(**_NO_HTTP, **{_OPEN_TO_NETWORK: is_open}), _without_reports():
        import ray

        if is_open == "0" and not ip_address(ray.util.get_node_ip_address()).is_loopback:
            raise InputError(
                f"Ray was imported earlier, and would listen on the network: set "
                f"{_OPEN_TO_NETWORK}=0 before importing it, or call ray.init yourself"
            )
        yield


def _without_reports() -> AbstractContextManager[None]:
    return environment(RAY_USAGE_STATS_ENABLED=os.environ.get("RAY_USAGE_STATS_ENABLED", "0"))


@contextmanager
def connected(address: str) -> Iterator[None]:
    """A connection that the caller has made with `ray.init` is used, and left open."""
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        yield
        return
    with _without_reports():
        try:
            _connect(address)
            yield
        finally:
            if "ray" in sys.modules:
                sys.modules["ray"].shutdown()


def _connect(address: str) -> None:
    on_stop = signal.getsignal(signal.SIGTERM)
    quiet = {"logging_level": logging.ERROR, "log_to_driver": False}
    try:
        if address == "local":
            # The model's own code, in the workers, gets the user's proxies back.
            own = {
                name: os.environ.get(name, os.environ.get(name.upper(), "")) for name in _NO_HTTP
            }
            with private_cluster():
                import ray

                ray.init("local", include_dashboard=False, runtime_env={"env_vars": own}, **quiet)
            return
        if address != "auto":
            # Ray itself would try a wrong address for many minutes.
            place = urlsplit(address if "://" in address else f"//{address}")
            if not place.hostname or not place.port:
                raise ValueError("give local, auto, HOST:PORT or ray://HOST:PORT")
            socket.create_connection((place.hostname, place.port), _SECONDS_TO_REACH).close()
        import ray

        ray.init(address, **quiet)
    except Exception as error:
        raise InputError(f"cannot use Ray at {address} ({one_line(error)})") from error
    finally:
        if signal.getsignal(signal.SIGTERM) != on_stop:  # Ray's own would skip the partial report
            signal.signal(signal.SIGTERM, on_stop)
