"""The `headrace-bench` command."""

import asyncio
import contextlib
import gc
import json
import math
import resource
import signal
import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import asdict
from itertools import cycle
from pathlib import Path
from random import Random

import anyio
from tqdm import tqdm

from headrace import SamplingParams
from headrace.load_tests.exchange import BenchError, Exchange, UserTurns
from headrace.load_tests.figure import new_figure
from headrace.load_tests.flags import parse_flags
from headrace.load_tests.generator import Load, Run, run_load
from headrace.load_tests.plots import plot_run, plot_sweep
from headrace.load_tests.prompt_file import read_prompts
from headrace.load_tests.prompts import Shape, made_up
from headrace.load_tests.summary import Summary, summarize
from headrace.load_tests.sweep import Sweep, sweep
from headrace.load_tests.tables import run_table, sweep_table
from headrace.load_tests.targets.in_process import check_names, in_process
from headrace.load_tests.targets.remote import remote
from headrace.load_tests.targets.target import Target

_PROBE_CONVERSATIONS = (10, 100_000)
_INTERRUPTED = 128 + signal.SIGINT


def main(argv: list[str] | None = None) -> None:
    try:
        # Each stream takes a descriptor, and the usual soft limit is 256 or 1,024.
        with contextlib.suppress(ValueError, OSError):
            _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
        sys.exit(anyio.run(bench, parse_flags(argv)))
    except BenchError as error:
        print(f"headrace-bench: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)


async def bench(flags: Namespace) -> int:
    """Measure, report, and return the exit code."""
    conversations = _conversations(flags)
    figure = new_figure(flags.plot, 13, 4) if flags.plot else None
    for path in filter(None, (flags.json, flags.plot)):
        _check_writable(path)
    async with _open_target(flags) as target:
        with _interruption() as stop:
            measured = await _measure(target, conversations, flags, stop)

    figures: Sweep | Summary
    if isinstance(measured, Sweep):
        figures, failed = measured, measured.highest_rate is None
        print(sweep_table(measured))
    else:
        figures = summary = summarize(measured, flags.limits)
        failed = bool(summary.errors) or not summary.completed
        print(run_table(summary, is_remote=not flags.engine))
    if flags.json:
        settings = {"target": flags.url or flags.engine, "api": flags.api}
        report = settings | {"limits_ms": asdict(flags.limits)} | asdict(figures)
        flags.json.write_text(json.dumps(report, indent=2) + "\n")
    if figure:
        if isinstance(measured, Sweep):
            plot_sweep(figure, measured)
        else:
            plot_run(figure, measured)
        figure.savefig(flags.plot)
    return _INTERRUPTED if stop.is_set() else int(failed)


async def _measure(
    target: Target, conversations: Iterator[UserTurns], flags: Namespace, stop: anyio.Event
) -> Run | Sweep:
    deadline, arrivals = time.monotonic() + flags.duration, Random(flags.seed)

    async def send(label: str, count: int, rate: float | None) -> Run:
        load = Load(
            conversations=count,
            concurrency=flags.concurrency or (1024 if rate else 8),
            rate=rate,
            seconds=deadline - time.monotonic(),
            request_seconds=flags.timeout,
            think_seconds=flags.think,
        )
        failures = 0

        def advance(last: Exchange) -> None:
            nonlocal failures
            if last.error:
                failures += 1
                bar.set_postfix(failed=failures, refresh=False)
            bar.update()

        with tqdm(desc=label, total=count, unit="conv", leave=False, disable=None) as bar:
            return await run_load(
                target, conversations, load, random=arrivals, stop=stop, on_conversation=advance
            )

    async def probe(rate: float) -> Summary:
        # A fixed count would shrink to one short burst as the rate grows, and never fill a queue.
        fewest, most = _PROBE_CONVERSATIONS
        count = math.ceil(min(max(rate * flags.probe_seconds, fewest), most))
        return summarize(await send(f"{rate:.3g}/s", count, rate), flags.limits)

    if flags.warmup:
        await send("warm-up", flags.warmup, None)
    if flags.sweep:
        return await sweep(probe, flags.rate or 1.0, flags.good_percent / 100)
    return await send("load", flags.conversations, flags.rate)


def _conversations(flags: Namespace) -> Iterator[UserTurns]:
    if flags.prompts:
        return cycle(read_prompts(flags.prompts, flags.api, flags.output_tokens, flags.fields))
    names = ("prompt_tokens", "output_tokens", "turns", "shared_prefix", "prefixes", "token_ids")
    shape = Shape(fields=flags.fields, **{name: getattr(flags, name) for name in names})
    return made_up(shape, Random(flags.seed))


def _open_target(flags: Namespace) -> contextlib.AbstractAsyncContextManager[Target]:
    if flags.url:
        return remote(flags.url, flags.api, flags.model, flags.api_key)
    check_names("--extra", flags.extra, SamplingParams)
    return in_process(flags.engine, flags.engine_options, chat=flags.api == "chat")


def _check_writable(path: Path) -> None:
    is_new = not path.exists()
    try:
        path.open("a").close()
    except OSError as error:
        raise BenchError(f"cannot write {path}: {error.strerror}") from None
    if is_new:
        path.unlink()


@contextlib.contextmanager
def _interruption() -> Iterator[anyio.Event]:
    """While measuring, a signal only ends the load, and no import's heap is walked."""
    stop, loop = anyio.Event(), asyncio.get_running_loop()
    signals = (signal.SIGINT, signal.SIGTERM)
    for number in signals:
        loop.add_signal_handler(number, stop.set)
    gc.freeze()
    try:
        yield stop
    finally:
        gc.unfreeze()
        for number in signals:
            loop.remove_signal_handler(number)
