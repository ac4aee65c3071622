"""A Ray for this server alone: it listens on loopback, and contacts nothing outside the machine.

Two things here have no setting in Ray and replace its private functions. They raise if those are
gone, and pyproject.toml admits only the release whose source was read for such things.
"""

import os
import secrets
import time
from contextlib import suppress
from typing import Any

import psutil

_EXIT_SECONDS = 3


def set_environment() -> None:
    """Before Ray is imported. Its processes inherit this."""
    os.environ.update(
        # Despite its name, on Linux too. Otherwise Ray finds its address by connecting a socket to
        # a public DNS server, even when it is given 127.0.0.1, and listens on every interface.
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        RAY_USAGE_STATS_ENABLED="0",
        # Either would open ports on every interface.
        RAY_SERVE_ENABLE_HA_PROXY="0",
        RAY_SERVE_ENABLE_DIRECT_INGRESS="0",
        # Ray runs any code it is sent, and other users of the machine can reach loopback.
        RAY_AUTH_MODE="token",
        RAY_AUTH_TOKEN=secrets.token_hex(32),
    )


def start(**logging: Any) -> None:
    import ray
    from ray._private.node import Node

    # Even with the dashboard and usage reports off, this process asks three clouds' metadata
    # addresses which cloud it is in. Serve does not need it.
    _replace(Node, "start_api_server", lambda *_, **__: None)
    ray.init(
        address="local",
        include_dashboard=False,
        # Ray would start an idle worker for each core. Local replicas reserve none.
        num_cpus=0,
        # On finding a TPU, Ray asks the metadata server about it.
        resources={"TPU": 0},
        # Updates are small. The default is 30% of the machine's memory.
        object_store_memory=256 << 20,
        **logging,
    )


def stop() -> None:
    import ray

    # Listed first: once their parents are gone, they are no longer ours to find.
    family = psutil.Process().children(recursive=True)
    ray.shutdown()
    _kill(family)


def kill() -> None:
    """At once, even while Ray is starting."""
    _kill(psutil.Process().children(recursive=True))


def keep_replica_on_loopback() -> None:
    """In a replica's constructor. Serve then opens a gRPC port, which it would bind to [::]."""
    from ray.serve._private import replica

    _replace(
        replica,
        "add_port_to_grpc_server",
        lambda server, _: server.add_insecure_port("127.0.0.1:0"),
    )


def _kill(processes: list[psutil.Process]) -> None:
    """Ray's daemons end with this process, but their children would linger."""
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    deadline = time.monotonic() + _EXIT_SECONDS
    while any(map(_is_alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.01)


def _is_alive(process: psutil.Process) -> bool:
    # Waiting for an orphan to be reaped could take for ever in a container.
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _replace(owner: object, name: str, function: object) -> None:
    if not hasattr(owner, name):
        raise RuntimeError(f"this Ray has no {name}, so it cannot be kept to the machine")
    setattr(owner, name, function)
