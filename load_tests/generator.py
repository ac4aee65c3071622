"""Sends conversations to a target, at a fixed concurrency or as Poisson arrivals."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from random import Random

import aiohttp
import anyio
import msgspec

from headrace.load_tests.exchange import Exchange, UserTurns
from headrace.load_tests.targets.target import RequestFailed, Target


@dataclass(frozen=True, slots=True, kw_only=True)
class Load:
    conversations: int
    concurrency: int
    """Most conversations open at once."""
    rate: float | None = None
    """Mean arrivals a second. With None, one arrives whenever there is room."""
    seconds: float = 600.0
    """The run is cut off after this long."""
    request_seconds: float = 120.0
    think_seconds: float = 0.0
    """The pause between a reply and the next turn."""


@dataclass(slots=True)
class Run:
    load: Load
    started: float
    exchanges: list[Exchange] = field(default_factory=list)
    seconds: float = 0.0
    cpu_seconds: float = 0.0
    """Of this whole process."""
    cut_short: bool = True


async def run_load(
    target: Target,
    conversations: Iterator[UserTurns],
    load: Load,
    *,
    random: Random | None = None,
    stop: anyio.Event | None = None,
    on_conversation: Callable[[Exchange], None] | None = None,
) -> Run:
    """`stop` ends it early. `on_conversation` gets the last exchange of each that ends."""
    run, cpu_before = Run(load, time.monotonic()), time.process_time()
    arrivals = random or Random()
    room = anyio.Semaphore(load.concurrency, fast_acquire=True)

    async def converse(conversation: UserTurns, planned: float) -> None:
        exchange = Exchange(conversation[0], planned)
        run.exchanges.append(exchange)
        if load.rate:
            await room.acquire()  # The wait for room counts as latency.
        await perform(target, exchange, load.request_seconds)
        for turn in conversation[1:]:
            if exchange.error:
                break
            planned = time.monotonic() + load.think_seconds
            if load.think_seconds:
                await anyio.sleep(load.think_seconds)
            exchange = Exchange(turn, planned, (*exchange.earlier, exchange))
            run.exchanges.append(exchange)
            await perform(target, exchange, load.request_seconds)
        room.release()
        if on_conversation:
            on_conversation(exchange)

    async def arrive() -> None:
        planned = run.started
        async with anyio.create_task_group() as users:
            for conversation in islice(conversations, load.conversations):
                if load.rate:
                    await anyio.sleep(max(0.0, planned - time.monotonic()))
                    users.start_soon(converse, conversation, planned)
                    # From the plan and not the clock, so that falling behind thins no traffic.
                    planned += arrivals.expovariate(load.rate)
                else:
                    await room.acquire()
                    users.start_soon(converse, conversation, time.monotonic())
        run.cut_short = False
        tasks.cancel_scope.cancel()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(arrive)
        with anyio.move_on_after(load.seconds):
            await (stop or anyio.Event()).wait()
        tasks.cancel_scope.cancel()
    run.seconds = time.monotonic() - run.started
    run.cpu_seconds = time.process_time() - cpu_before
    return run


async def perform(target: Target, exchange: Exchange, seconds: float) -> None:
    """One request. Whatever goes wrong with it is recorded, not raised."""
    with anyio.move_on_after(seconds) as deadline:
        try:
            await target(exchange)
        except RequestFailed as error:
            exchange.error = str(error)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            exchange.error = f"unreadable frame: {error}"
        except (aiohttp.ClientError, OSError) as error:
            exchange.error = f"{type(error).__name__}: {error}"
    if deadline.cancelled_caught:
        exchange.error = f"not finished after {seconds:g} s"
    exchange.ended = time.monotonic()
