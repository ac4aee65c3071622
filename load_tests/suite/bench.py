"""What the parts of the suite share: settings, servers, and ways to measure."""

import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from dataclasses import dataclass, field
from pathlib import Path
from random import Random

import anyio

from headrace.load_tests.exchange import BenchError, Exchange, UserTurn, UserTurns
from headrace.load_tests.generator import Load, Run, perform, run_load
from headrace.load_tests.prompts import Shape, made_up
from headrace.load_tests.suite.server import Server, running_server
from headrace.load_tests.targets.target import Target

GREEDY = {"ignore_eos": True, "temperature": 0}
# All four are given, since servers differ in their defaults.
SAMPLED = {"ignore_eos": True, "temperature": 0.8, "top_p": 0.95, "top_k": 40, "min_p": 0}
REQUEST_SECONDS = 300.0
_QUICK_DIVISOR = 8

Measure = Callable[[], Awaitable[float]]


@dataclass(frozen=True, slots=True)
class TableRow:
    figure: str
    measured: str
    against: str = ""
    ratio: str = ""

    def __str__(self) -> str:
        return f"| {self.figure} | {self.measured} | {self.against} | {self.ratio} |"


@dataclass(slots=True, kw_only=True)
class Bench:
    model: str
    device: str
    peer: str | None
    repeats: int
    quick: bool
    scratch: Path
    stack: AsyncExitStack
    _kept: dict[tuple[str, ...], Server] = field(default_factory=dict)

    def size(self, full: int) -> int:
        """A count of tokens or streams at this run's scale."""
        return min(full, max(2, full // _QUICK_DIVISOR)) if self.quick else full

    def new_server(self, *flags: str, traced: bool = False) -> AbstractAsyncContextManager[Server]:
        flags = ("--device", self.device, *flags)
        return running_server(self.model, flags, self.scratch, traced=traced)

    async def server(self, *flags: str) -> Server:
        """Kept for later parts: an idle server takes no CPU time, and starting one does."""
        if flags not in self._kept:
            self._kept[flags] = await self.stack.enter_async_context(self.new_server(*flags))
        return self._kept[flags]

    async def compare(
        self, figure: str, unit: str, ours: Measure, name: str, other: Measure
    ) -> TableRow:
        """The two take turns, and the pair with the median ratio is the one shown."""
        pairs = [(await ours(), await other()) for _ in range(self.repeats)]
        return ratio_row(figure, unit, name, pairs)


def ratio_row(figure: str, unit: str, name: str, pairs: Sequence[tuple[float, float]]) -> TableRow:
    first, second = sorted(pairs, key=lambda pair: pair[0] / pair[1])[(len(pairs) - 1) // 2]
    ratio = f"{first / second:.2f} \N{MULTIPLICATION SIGN}"
    return TableRow(figure, f"{first:,.1f} {unit}", f"{name}: {second:,.1f}", ratio)


def random_ids(prompt_tokens: int, output_tokens: int, **fields: object) -> Iterator[UserTurns]:
    shape = Shape(
        prompt_tokens=prompt_tokens,
        output_tokens=output_tokens,
        token_ids=True,
        fields=GREEDY | fields,
    )
    return made_up(shape, Random())


async def run_exactly(
    target: Target, conversations: Iterator[UserTurns], count: int, streams: int
) -> Run:
    load = Load(conversations=count, concurrency=streams, request_seconds=REQUEST_SECONDS)
    run = await run_load(target, conversations, load)
    for exchange in run.exchanges:
        _check(exchange)
    return run


async def ask(target: Target, turn: UserTurn, earlier: Sequence[Exchange] = ()) -> Exchange:
    exchange = Exchange(turn, time.monotonic(), earlier)
    await perform(target, exchange, REQUEST_SECONDS)
    _check(exchange)
    return exchange


async def wait_for_frames(exchanges: Sequence[Exchange], frames: int) -> None:
    """Or for one of them to end, which its own time limit ensures."""
    while any(len(each.frame_times) < frames for each in exchanges):
        if any(each.ended for each in exchanges):
            return
        await anyio.sleep(0.005)


def tokens_per_s(run: Run) -> float:
    return sum(exchange.output_tokens for exchange in run.exchanges) / run.seconds


def _check(exchange: Exchange) -> None:
    """A figure from a run that did less than it was asked would flatter the server."""
    if not exchange.completed:
        raise BenchError(f"a request failed: {exchange.error or 'the run took too long'}")
    if exchange.reported_tokens != (asked := exchange.turn.max_tokens):
        raise BenchError(f"asked for {asked} tokens, and got {exchange.reported_tokens}")
