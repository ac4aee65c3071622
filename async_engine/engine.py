"""The engine's lifetime and its public calls."""

import os
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, fields
from itertools import chain
from typing import Self, Unpack

import anyio
from anyio.abc import TaskGroup

from headrace.admission import Prompt, admit
from headrace.errors import EngineError, OverloadedError
from headrace.loading import LoadedModel, load
from headrace.options import EngineKeywords, EngineOptions
from headrace.pipeline import Pipeline
from headrace.results import Delta, Progress, Result, merged
from headrace.sampler.params import SamplingParams
from headrace.sampler.validation import InvalidRequest
from headrace.stats import Stats
from headrace.stream import Stream
from headrace.text.tokenizer import Tokenizer
from headrace.trace import Trace

# More would only take cores from the device. The host's own worker threads are left to the host.
_TOKENIZING_THREADS = 4
# Closing waits for the steps in flight. After this long it goes on in the background.
_CLOSING_SECONDS = 10


@dataclass(slots=True)
class _Running:
    model: LoadedModel
    pipeline: Pipeline
    tasks: TaskGroup
    failed: anyio.Event
    tokenizing: anyio.CapacityLimiter
    streams: set[Stream] = field(default_factory=set)
    preparing: int = 0
    """Sequences that are accepted, and have yet to reach the scheduler."""
    stopped: bool = False
    failure: Exception | None = None


class AsyncEngine:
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
        self._running = running = _Running(
            model,
            Pipeline(
                model.device, overlap=options.overlap, speculate=options.speculate, trace=trace
            ),
            anyio.create_task_group(),
            anyio.Event(),
            anyio.CapacityLimiter(_TOKENIZING_THREADS),
        )
        await running.tasks.__aenter__()
        running.tasks.start_soon(_run, running, options.step_timeout, trace)
        return self

    async def __aexit__(self, *_: object) -> None:
        tasks = self._started().tasks
        tasks.cancel_scope.cancel()
        # The caller's exception is kept from the task group, which would wrap it in a group.
        await tasks.__aexit__(None, None, None)

    @property
    def ready(self) -> bool:
        """Whether it can generate right now."""
        return self._running is not None and not self._running.stopped

    @property
    def device(self) -> str:
        """What the model runs on, in words."""
        return self._started().model.device.description

    @property
    def context_length(self) -> int:
        """Most tokens in a prompt and its output together."""
        return self._started().model.context_length

    @property
    def tokenizer(self) -> Tokenizer | None:
        """None for a model that has no tokenizer, and so takes and gives token ids alone."""
        return self._started().model.tokenizer

    def stats(self) -> Stats:
        return self._started().pipeline.stats()

    async def wait_failed(self) -> BaseException:
        """Return the cause if the engine fails. Until then, wait."""
        running = self._started()
        while running.failure is None:
            await running.failed.wait()
        return running.failure

    @asynccontextmanager
    async def stream(
        self, prompt: Prompt, params: SamplingParams | None = None, *, window: int | None = None
    ) -> AsyncIterator[Stream]:
        """Start a request on text, token ids, messages or a `Chat`. Leaving the block frees it.

        With a `window`, generation stays at most that many tokens ahead of `Stream.credit`.
        """
        running = self._started()
        _check_alive(running)
        params = SamplingParams() if params is None else params
        if not isinstance(params, SamplingParams):
            kind = type(params).__name__
            raise InvalidRequest(f"params is a {kind}, not SamplingParams", "params")
        _check_room(running, params.n, self._options.max_waiting)
        running.preparing += params.n
        try:
            token_ids, choices = await anyio.to_thread.run_sync(
                admit,
                running.model,
                prompt,
                params,
                window,
                abandon_on_cancel=True,
                limiter=running.tokenizing,
            )
        finally:
            running.preparing -= params.n
        _check_alive(running)
        stream = Stream(running.pipeline, token_ids, choices)
        running.streams.add(stream)
        try:
            yield stream
        finally:
            # No await here, so this also works in a task that is being cancelled.
            running.streams.remove(stream)
            stream.abort()

    async def generate(self, prompt: Prompt, params: SamplingParams | None = None) -> Result:
        """Run a request to its end."""
        deltas: dict[int, list[Delta]] = {}
        async with self.stream(prompt, params) as stream:
            async for delta in stream:
                deltas.setdefault(delta.index, []).append(delta)
        choices = [_joined(deltas[index]) for index in sorted(deltas)]
        return Result(
            **{field.name: getattr(choices[0], field.name) for field in fields(Delta)},
            choices=choices,
            prompt_token_ids=stream.prompt_token_ids,
            usage=stream.usage,
        )

    def _started(self) -> _Running:
        if self._running is None:
            raise EngineError("the engine is not open: use it inside `async with`")
        return self._running


async def _run(running: _Running, step_timeout: float, trace: Trace | None) -> None:
    """A stage's failure stops here, so that it never cancels the code around the engine."""
    try:
        await running.pipeline.run(step_timeout)
    except ExceptionGroup as group:
        running.failure = group.exceptions[0]
        running.failed.set()
    finally:
        running.stopped = True
        for stream in running.streams:
            stream._fail(_stop_error(running))
        with anyio.CancelScope(shield=True):
            try:
                with anyio.move_on_after(min(step_timeout, _CLOSING_SECONDS)):
                    close = running.model.device.close
                    await anyio.to_thread.run_sync(close, abandon_on_cancel=True)
                if trace:
                    await anyio.to_thread.run_sync(trace.save)
            except Exception as error:
                if running.failure is None:
                    raise
                # A device that has failed may well fail to close, and the caller is still running.
                running.failure.add_note(f"closing the device then failed too: {error!r}")


def _check_alive(running: _Running) -> None:
    if running.stopped:
        raise _stop_error(running)


def _check_room(running: _Running, sequences: int, max_waiting: int) -> None:
    queued = running.pipeline.backlog + running.preparing
    # A request too large for the whole queue gets in when none waits, or it never would.
    alone = not (running.preparing or running.pipeline.has_waiting) and queued < max_waiting
    if queued + sequences > max_waiting and not alone:
        raise OverloadedError(f"the queue is full, at max_waiting {max_waiting}: try again shortly")


def _stop_error(running: _Running) -> EngineError:
    cause = running.failure
    error = EngineError(f"the engine failed: {cause!r}" if cause else "the engine is closed")
    error.__cause__ = cause
    return error


def _joined(deltas: list[Delta]) -> Delta:
    first, last = deltas[0], deltas[-1]
    logprobs = list(chain.from_iterable(delta.logprobs or () for delta in deltas))
    return Delta(
        first.index,
        "".join(delta.text for delta in deltas),
        list(chain.from_iterable(delta.token_ids for delta in deltas)),
        None if first.logprobs is None else logprobs,
        last.finish_reason,
        last.stop_reason,
        first.prompt_logprobs,
        merged(chain.from_iterable(delta.parts for delta in deltas)),
    )
