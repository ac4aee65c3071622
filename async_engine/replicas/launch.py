"""From the command line's flags to an open `ReplicatedEngine`. Ray is imported only then."""

import argparse
import asyncio
import os
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Self, cast

from headrace.errors import LoadError
from headrace.options import EngineKeywords, EngineOptions
from headrace.replicas import local_ray
from headrace.results import Progress

if TYPE_CHECKING:
    from headrace import AsyncEngine
    from headrace.replicas.cluster import Cluster

_INSTALL = "--replicas needs Ray Serve: pip install 'headrace[ray]'"


@dataclass(frozen=True, slots=True)
class Replicas:
    count: int
    ray_address: str | None = None

    @staticmethod
    def add_flags(command: argparse.ArgumentParser) -> None:
        flag = command.add_argument_group("replicas (pip install 'headrace[ray]')").add_argument
        flag(
            "--replicas",
            type=_count,
            metavar="N",
            help="run N engines on Ray Serve, each with a GPU or a share of the cores; "
            "the engine flags apply to each (default: one engine, in this process)",
        )
        flag(
            "--ray-address",
            metavar="HOST:PORT",
            help="run the replicas on this Ray cluster, or with auto on the one that this machine "
            "is part of (default: start a Ray on loopback)",
        )

    @classmethod
    def from_flags(cls, flags: argparse.Namespace) -> Self | None:
        if flags.replicas is None and flags.ray_address is None:
            return None
        return cls(flags.replicas or 1, flags.ray_address)

    @asynccontextmanager
    async def open(
        self, model: str, options: EngineKeywords, on_progress: Callable[[Progress], None]
    ) -> AsyncIterator["AsyncEngine"]:
        self._check(options)
        self._set_environment()
        loop = asyncio.get_running_loop()
        with ThreadPoolExecutor(1, "ray") as thread:
            blocking = partial(loop.run_in_executor, thread)
            # Here and first, so that the replicas of one machine share one download.
            folder = await blocking(_fetch, model, EngineOptions(**options), on_progress)
            cluster = await blocking(_import_cluster, self.ray_address)
            from headrace.chat.tokenizer import Tokenizer
            from headrace.replicas.engine import ReplicatedEngine

            # Replicas do not share this process's working directory.
            name = str(folder.absolute()) if os.path.isdir(model) else model
            try:
                channels = await blocking(cluster.deploy, name, self.count, options)
                has_text = options.get("load_format") != "dummy"
                tokenizer = thread.submit(Tokenizer.load, folder) if has_text else None
                async with ReplicatedEngine(model, channels) as engine:
                    engine.tokenizer = await asyncio.wrap_future(tokenizer) if tokenizer else None
                    yield cast("AsyncEngine", engine)
            finally:
                await blocking(cluster.close)

    def abandon(self) -> None:
        """For a process that is about to exit without leaving `open`."""
        if self.ray_address is None:
            local_ray.kill()

    def _check(self, options: EngineKeywords) -> None:
        if find_spec("ray") is None:
            raise LoadError(_INSTALL)
        if (device := options.get("device", "")).startswith("cuda:"):
            raise LoadError(
                f"device is {device}, but Ray gives each replica its GPU: "
                "use cuda, and choose among the GPUs with CUDA_VISIBLE_DEVICES"
            )
        if (address := self.ray_address) in ("", "local") or "://" in (address or ""):
            raise LoadError(f"--ray-address is {address!r}: give the head's HOST:PORT, or auto")

    def _set_environment(self) -> None:
        # Ray would answer SIGTERM with a stack dump.
        os.environ["RAY_DISABLE_FAILURE_SIGNAL_HANDLER"] = "1"
        if self.ray_address is None:
            local_ray.set_environment()


def _fetch(model: str, options: EngineOptions, report: Callable[[Progress], None]) -> Path:
    from headrace.model.files import find_model

    return find_model(model, options.revision, report, config_only=options.load_format == "dummy")


def _import_cluster(address: str | None) -> "Cluster":
    try:
        from headrace.replicas.cluster import Cluster
    except ImportError as error:  # Ray is there, but not what Serve needs.
        raise LoadError(_INSTALL) from error
    return Cluster(address)


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a count of 1 or more")
    return int(text)
