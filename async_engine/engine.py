"""The engine's lifetime and its public calls."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Self, Unpack

import anyio

from headrace.backends.daemon import Daemon
from headrace.chat.prompt import Prompt
from headrace.chat.tokenizer import Tokenizer
from headrace.errors import EngineError, LoadError
from headrace.interface import Engine, Stream
from headrace.loading import LoadedModel, load
from headrace.monitoring.trace import Trace
from headrace.monitoring.watchdog import watch
from headrace.options import EngineKeywords, EngineOptions
from headrace.pipeline import Pipeline
from headrace.requests.intake import Intake
from headrace.requests.local_stream import LocalStream
from headrace.requests.waker import Waker
from headrace.results import Progress
from headrace.sampler.params import SamplingParams
from headrace.stats import Stats

# Closing waits for the steps in flight. After this long it goes on in the background.
_CLOSING_SECONDS = 10


@dataclass(slots=True)
class _Running:
    model: LoadedModel
    pipeline: Pipeline
    intake: Intake
    loop: asyncio.AbstractEventLoop
    scope: anyio.CancelScope = field(default_factory=anyio.CancelScope)
    waker: Waker = field(default_factory=Waker)
    failed: anyio.Event = field(default_factory=anyio.Event)
    streams: set[Stream] = field(default_factory=set)
    stopped: bool = False
    failure: BaseException | None = None


class AsyncEngine(Engine):
    """Generates from one model. `async with` loads it, and leaving the block frees it.

    `model` is a Hub name or a folder. `on_progress` is called from another thread while it loads.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        on_progress: Callable[[Progress], None] | None = None,
        **options: Unpack[EngineKeywords],
    ) -> None:
        if not isinstance(model, str | os.PathLike):
            raise LoadError(f"model is a {type(model).__name__}: give a Hub name or a folder")
        if on_progress is not None and not callable(on_progress):
            raise LoadError(f"on_progress is a {type(on_progress).__name__}, not a function")
        self.model = os.fspath(model)
        self._options = EngineOptions(**options)
        self._on_progress = on_progress
        self._running: _Running | None = None

    async def __aenter__(self) -> Self:
        if self.ready:
            raise EngineError("the engine is already open")
        options = self._options
        trace = await anyio.to_thread.run_sync(Trace, options.trace) if options.trace else None
        model = await load(self.model, options, self._on_progress)
        pipeline = Pipeline(
            model.device, overlap=options.overlap, speculate=options.speculate, trace=trace
        )
        intake = Intake(model, pipeline.sequences, options.max_waiting)
        self._running = _Running(model, pipeline, intake, asyncio.get_running_loop())
        # Not in a task group, which only the task that entered it may leave: an application's
        # start-up and shut-down hooks often run in two.
        self._task = asyncio.create_task(_run(self._running, options.step_timeout, trace))
        return self

    async def __aexit__(self, *_: object) -> None:
        running = self._started()
        if not self._task.done():
            _check_loop(running)
            running.scope.cancel()
            with anyio.CancelScope(shield=True):
                await asyncio.shield(self._task)

    @property
    def ready(self) -> bool:
        return self._running is not None and not self._running.stopped

    @property
    def device(self) -> str:
        return self._started().model.device.description

    @property
    def context_length(self) -> int:
        return self._started().model.context_length

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self._started().model.tokenizer

    def stats(self) -> Stats:
        return self._started().pipeline.monitor.stats()

    async def wait_failed(self) -> BaseException:
        running = self._started()
        while running.failure is None:
            await running.failed.wait()
        return running.failure

    @asynccontextmanager
    async def stream(
        self, prompt: Prompt, params: SamplingParams | None = None, *, window: int | None = None
    ) -> AsyncIterator[Stream]:
        running = self._started()
        _check_alive(running)
        params = SamplingParams() if params is None else params
        try:
            token_ids, choices = await running.intake.prepare(prompt, params, window)
        except Exception:
            _check_alive(running)  # Closing breaks the preparations under way.
            raise
        _check_alive(running)
        stream = LocalStream(running.pipeline.sequences, running.waker, token_ids, choices)
        running.streams.add(stream)
        try:
            yield stream
        finally:
            # No await here, so this also works in a task that is being cancelled.
            running.streams.remove(stream)
            stream.abort()

    def _started(self) -> _Running:
        if self._running is None:
            raise EngineError("the engine is not open: use it inside `async with`")
        return self._running


async def _run(running: _Running, step_timeout: float, trace: Trace | None) -> None:
    """A stage's failure stops here, so that it never cancels the code around the engine."""
    try:
        with running.scope:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(running.pipeline.run)
                tasks.start_soon(running.waker.run)
                tasks.start_soon(watch, running.pipeline.steps, step_timeout)
    except BaseExceptionGroup as group:  # A panic in Rust is no `Exception`.
        running.failure = group
        while isinstance(running.failure, BaseExceptionGroup):
            running.failure = running.failure.exceptions[0]
        running.failed.set()
    finally:
        running.stopped = True
        running.intake.close()
        for stream in running.streams:
            stream.fail(_stop_error(running))
        with anyio.CancelScope(shield=True):
            try:
                await _close(running.model, max(1, min(step_timeout, _CLOSING_SECONDS)))
                if trace:
                    await anyio.to_thread.run_sync(trace.save)
            except Exception as error:
                if running.failure is None:
                    raise
                # A device that has failed may well fail to close, and the caller is still running.
                running.failure.add_note(f"closing the device then failed too: {error!r}")


async def _close(model: LoadedModel, seconds: float) -> None:
    closer = Daemon("close")
    closed = closer.submit(model.close)
    closer.stop()
    with anyio.move_on_after(seconds):
        await asyncio.wrap_future(closed)
        closer.join()


def _check_alive(running: _Running) -> None:
    if running.stopped:
        raise _stop_error(running)
    _check_loop(running)


def _check_loop(running: _Running) -> None:
    if asyncio.get_running_loop() is not running.loop:
        raise EngineError(
            "the engine belongs to the event loop that opened it: "
            "from another thread, use asyncio.run_coroutine_threadsafe"
        )


def _stop_error(running: _Running) -> EngineError:
    cause = running.failure
    error = EngineError(f"the engine failed: {cause!r}" if cause else "the engine is closed")
    error.__cause__ = cause
    return error
