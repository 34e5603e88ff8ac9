"""This process's connection to Ray: to the user's cluster, or to a private one on loopback."""

import contextlib
import logging
import os
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from abreast.core.errors import BackendError, ConfigError, one_line
from abreast.core.notices import notice
from abreast.core.sizes import MIB
from abreast.distributed import network
from abreast.options.kinds import parse_address

_OBJECT_STORE = 80 * MIB
"""About the least that Ray takes. No tensor passes through it."""
_PRIVATE = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
"""Despite its name, the first keeps a local Ray on loopback on Linux too."""
_lock = threading.RLock()
_users = 0
"""How many engines use the session that we opened."""


@contextlib.contextmanager
def ray_session(timeout: float) -> Iterator[Any]:
    """Joins the user's Ray, or starts a private one, and yields the module. The user's own session is left open."""
    global _users
    try:
        import ray
    except (ImportError, OSError) as error:
        raise BackendError(
            f"distributed_executor_backend='ray' needs Ray, which cannot be imported ({one_line(error)}). Run "
            "`pip install 'abreast[cluster]'`. On one host, leave the option out: ranks need no Ray there."
        ) from None
    with _lock:
        ours = _users > 0 or not ray.is_initialized()
        if not ray.is_initialized():
            _open(ray, timeout)
        _users += 1 if ours else 0
    try:
        yield ray
    finally:
        with _lock:
            _users -= 1 if ours else 0
            if ours and _users == 0:
                ray.shutdown()


def _open(ray: Any, timeout: float) -> None:
    address = _running_cluster(timeout)
    quiet = {"logging_level": logging.ERROR, "log_to_driver": False}
    try:
        if address:
            ray.init(address=address, **quiet)
        else:
            notice("starting a local Ray. To use a cluster, run `ray start` or set RAY_ADDRESS.")
            _init_on_loopback(ray, **quiet)
    except Exception as error:  # Ray raises many kinds
        ray.shutdown()
        fix = "Run this on a node of the cluster, with the same Ray and Python as it has, and check `ray status`."
        raise BackendError(
            f"Ray could not {f'be joined at {address}' if address else 'be started'} ({one_line(error, 500)}). "
            + (fix if address else "On one host, leave out distributed_executor_backend: ranks need no Ray there.")
        ) from None


def _init_on_loopback(ray: Any, **options: Any) -> None:
    """Ray's own processes read the variables. This process has already read one into a constant, so that is set too.

    Ray's API server is not started. Without a dashboard it only gathers usage statistics, for which it asks the cloud's
    metadata address where it is, even when they are off.
    """
    from unittest import mock

    before = {name: os.environ[name] for name in _PRIVATE if name in os.environ}
    os.environ.update(_PRIVATE)
    try:
        with (
            mock.patch.object(ray._private.ray_constants, "ENABLE_RAY_CLUSTER", False, create=True),
            mock.patch.object(ray._private.node.Node, "start_api_server"),
        ):
            ray.init(address="local", include_dashboard=False, object_store_memory=_OBJECT_STORE, **options)
    finally:
        for name in _PRIVATE:
            del os.environ[name]
        os.environ.update(before)


def _running_cluster(timeout: float) -> str | None:
    """Its address, after a test connection: Ray itself would try a dead address for many minutes."""
    given = os.environ.get("RAY_ADDRESS") or None
    if given == "local":
        return None
    if given and "://" in given:
        raise ConfigError(
            f"RAY_ADDRESS={given} is for Ray's client or job API, but ranks must reach this process directly. Run it "
            "on a node of the cluster (`ray job submit` does), with RAY_ADDRESS=auto or the head's host:port."
        )
    address = given
    if given in (None, "auto"):
        marker = Path(os.environ.get("RAY_TMPDIR") or os.environ.get("TMPDIR") or "/tmp") / "ray/ray_current_cluster"
        try:
            address = marker.read_text().strip()
        except OSError:
            return given
    try:
        network.connect(parse_address(address or ""), min(timeout, 10) if given else 1).close()
    except (OSError, ValueError) as error:
        if not given:  # `ray start` was run here once, and that cluster has ended
            return None
        raise BackendError(
            f"No Ray cluster answers at {address} ({one_line(error)}). Set RAY_ADDRESS to the host:port that "
            "`ray start --head` printed, or unset it to use a local Ray."
        ) from None
    return address
