"""The life of the server process: listen, load, serve, stop."""

import asyncio
import gc
import os
import signal
import sys
import time
from contextlib import AsyncExitStack, closing
from typing import TYPE_CHECKING

import anyio
import anyio.to_thread

from headrace import LoadError
from headrace.api.app import listening
from headrace.api.logs import ProgressBars, ProgressLines, log
from headrace.api.served_model import ServedModel
from headrace.options import EngineKeywords

if TYPE_CHECKING:
    from headrace import AsyncEngine


async def serve(
    model: str, served: ServedModel, host: str, port: int, options: EngineKeywords
) -> int:
    """Serve until a signal or a failure, and return the exit code."""
    started = time.monotonic()
    stop = anyio.Event()

    def on_signal(number: int) -> None:
        if stop.is_set() or not served.ready:
            # A second signal, or no stream to end. A download or an import cannot be interrupted.
            os._exit(128 + number)
        stop.set()

    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, on_signal, number)

    # The engine closes first, so that open streams report their end while they are connected.
    async with AsyncExitStack() as stack:
        try:
            url = await stack.enter_async_context(listening(served, host, port))
        except OSError as error:
            log.error(f"cannot listen on {host}:{port}, try another --port or --host: {error}")
            return 1
        log.info("listening", url=url, model=model)
        try:
            engine = await _load(stack, model, options)
        except LoadError as error:
            log.error(str(error))
            return 1
        # Torch and transformers leave a large heap that every full collection would walk.
        gc.freeze()
        served.attach(engine)
        log.info(
            "ready",
            url=url,
            device=engine.device,
            context_length=engine.context_length,
            seconds=round(time.monotonic() - started, 1),
        )
        return await _wait_for_end(engine, stop)


async def _load(stack: AsyncExitStack, model: str, options: EngineKeywords) -> "AsyncEngine":
    engine_type = await anyio.to_thread.run_sync(_import_engine)
    progress: ProgressBars | ProgressLines
    progress = ProgressBars() if sys.stderr.isatty() else ProgressLines()
    with closing(progress):
        engine = engine_type(model, on_progress=progress.update, **options)
        await stack.enter_async_context(engine)
    return engine


def _import_engine() -> "type[AsyncEngine]":
    """Importing torch takes seconds, during which /health and signals must be answered."""
    from headrace import AsyncEngine

    return AsyncEngine


async def _wait_for_end(engine: "AsyncEngine", stop: anyio.Event) -> int:
    exit_code = 0

    async def stop_on_failure() -> None:
        nonlocal exit_code
        log.error("the engine failed", exc_info=await engine.wait_failed())
        exit_code = 1
        stop.set()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(stop_on_failure)
        await stop.wait()
        tasks.cancel_scope.cancel()
    log.info("stopping")
    return exit_code
