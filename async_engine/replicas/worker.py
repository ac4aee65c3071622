"""The replica's end: runs commands on an engine, and gathers what its streams give."""

import asyncio
import os
import pickle
import traceback
from collections.abc import AsyncGenerator, Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field

import anyio

from headrace.errors import EngineError, GenerationError, InvalidRequest, LoadError, OverloadedError
from headrace.interface import MAX_UNREAD_TOKENS, Engine, Stream
from headrace.replicas.messages import (
    Abort,
    Command,
    Credit,
    Leave,
    Loaded,
    Open,
    Read,
    Stop,
    StreamDelta,
    Update,
    encode_update,
)
from headrace.results import Stats
from headrace.signals import Signal

STATS_SECONDS = 0.1
_IDLE_STATS_SECONDS = 1.0


@dataclass(slots=True)
class _Relay:
    scope: anyio.CancelScope = field(default_factory=anyio.CancelScope)
    stream: Stream | None = None
    unread_tokens: int = 0
    is_aborted: bool = False
    may_go_on: Signal = field(default_factory=Signal)


class Worker:
    """Its engine lives as long as its one `feed`."""

    def __init__(self, open_engine: Callable[[], AbstractAsyncContextManager[Engine]]) -> None:
        self._open_engine = open_engine
        self._relays: dict[int, _Relay] = {}
        self._next = Update()
        self._has_update = asyncio.Event()
        self._life = anyio.CancelScope()

    async def feed(self) -> AsyncGenerator[bytes, None]:
        """Updates, up to a failure or a `Stop`."""
        running = asyncio.create_task(self._run())
        running.add_done_callback(lambda _: self._has_update.set())
        try:
            is_last = False
            while not is_last:
                await self._has_update.wait()
                self._has_update.clear()
                update, self._next, is_last = self._next, Update(), running.done()
                yield encode_update(update)
        finally:
            self._life.cancel()

    def obey(self, commands: list[Command]) -> None:
        for command in commands:
            if isinstance(command, Stop):
                self._life.cancel()
            elif isinstance(command, Open):
                self._relays[command.stream] = _Relay()
                self._tasks.start_soon(self._relay, command)
            elif relay := self._relays.get(command.stream):  # It may have ended meanwhile.
                _steer(relay, command)

    async def _run(self) -> None:
        try:
            async with self._open_engine() as engine:
                self._engine = engine
                with self._life:
                    async with anyio.create_task_group() as self._tasks:
                        self._outgoing().loaded = Loaded(
                            engine.device, engine.context_length, os.getpid()
                        )
                        self._next.stats = engine.stats()
                        self._tasks.start_soon(self._watch_stats, self._next.stats)
                        cause = await engine.wait_failed()
                        self._outgoing().failure = EngineError(f"the engine failed: {cause!r}")
                        self._life.cancel()
        except Exception as error:
            self._outgoing().failure = _portable(error)

    async def _watch_stats(self, reported: Stats) -> None:
        while True:
            await anyio.sleep(STATS_SECONDS)
            stats = self._engine.stats()
            is_old = stats.uptime_seconds - reported.uptime_seconds >= _IDLE_STATS_SECONDS
            if stats != reported or is_old:
                self._outgoing().stats = reported = stats

    async def _relay(self, command: Open) -> None:
        key, relay = command.stream, self._relays[command.stream]
        try:
            with relay.scope:
                prompt, params, window = pickle.loads(command.request)
                async with self._engine.stream(prompt, params, window=window) as stream:
                    relay.stream = stream
                    self._outgoing().opened[key] = stream.prompt_token_ids
                    await self._forward(key, relay, stream, MAX_UNREAD_TOKENS * params.n)
        except Exception as error:
            self._outgoing().errors[key] = _portable(error)
        finally:
            del self._relays[key]

    async def _forward(self, key: int, relay: _Relay, stream: Stream, limit: int) -> None:
        reasoning_before = 0
        async for delta in stream:
            usage = stream.usage
            reasoning = usage.reasoning_tokens - reasoning_before
            reasoning_before = usage.reasoning_tokens
            self._outgoing().deltas.append(StreamDelta(key, delta, usage.cached_tokens, reasoning))
            relay.unread_tokens += len(delta.token_ids)
            # Not reading is what makes the engine pause the request.
            while relay.unread_tokens >= limit and not relay.is_aborted:
                await relay.may_go_on.wait()

    def _outgoing(self) -> Update:
        """The feed wakes after all the streams of a step have run, so they share an update."""
        self._has_update.set()
        return self._next


def _steer(relay: _Relay, command: Credit | Read | Abort | Leave) -> None:
    match command:
        case Leave():
            relay.scope.cancel()
        case Read():
            relay.unread_tokens -= command.tokens
        case Credit() if relay.stream:
            relay.stream.credit(command.tokens)
        case Abort() if relay.stream:
            relay.is_aborted = True
            relay.stream.abort()
    relay.may_go_on.send()


def _portable(error: Exception) -> Exception:
    """Our own errors cross as they are. Another library's might not unpickle."""
    ours = EngineError | GenerationError | InvalidRequest | LoadError | OverloadedError
    if isinstance(error, ours):
        return error
    portable = RuntimeError(repr(error))
    portable.add_note("".join(traceback.format_exception(error)))
    return portable
