"""A random-weight model behind `headrace serve`, with websocket clients in this process."""

import json
import string
import tempfile
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager
from itertools import chain, count, islice, product
from pathlib import Path
from typing import NamedTuple

import anyio
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from headrace.load_tests.exchange import BenchError, Exchange, UserTurn, UserTurns
from headrace.load_tests.generator import perform
from headrace.load_tests.gpu.serving import SAMPLING, ServingLoad
from headrace.load_tests.server_process import server_process
from headrace.load_tests.suite.bench import REQUEST_SECONDS, ask, run_exactly, wait_for_frames
from headrace.load_tests.summary import LatencyLimits, Summary, summarize
from headrace.load_tests.targets.remote import remote
from headrace.load_tests.targets.target import Target
from headrace.load_tests.trace_file import idle_share, read_trace
from headrace.model.config import read_config

LAUNCHER = "-c", "from headrace.load_tests.launcher import run_headrace; run_headrace()"
_END = "</s>"
_ARRIVALS = 5
# Between two arrivals, every stream gets so many frames.
_CALM_FRAMES = 2


class Streamed(NamedTuple):
    summary: Summary
    idle_share: float
    """Of the device, from the last stream's first token to the first stream's last."""


class Arrivals(NamedTuple):
    first_token_seconds: list[float]
    longest_gap_seconds: float
    """Of the running streams, from the first arrival on."""


async def stream_over_sockets(load: ServingLoad, launcher: Sequence[str], folder: Path) -> Streamed:
    with tempfile.TemporaryDirectory() as scratch:
        trace = Path(scratch, "trace.json")
        flags = "--max-running", str(load.streams), "--trace", str(trace)
        async with _served(load.model, launcher, flags, folder) as target:
            # The first round opens the sockets.
            for seed, tokens in enumerate((2, load.output_tokens)):
                conversations = _conversations(load.prompts(seed), tokens)
                run = await run_exactly(target, conversations, load.streams, load.streams)
        steps = read_trace(trace)["device"]
    if not all(exchange.text for exchange in run.exchanges):
        raise BenchError("a stream came without text")
    start = max(exchange.frame_times[0] for exchange in run.exchanges)
    end = min(exchange.frame_times[-1] for exchange in run.exchanges)
    if start >= end:
        raise BenchError("the streams never all ran at once")
    return Streamed(summarize(run, LatencyLimits()), idle_share(steps, start, end))


async def arrive_beside(
    load: ServingLoad, prompt_tokens: int, launcher: Sequence[str], folder: Path
) -> Arrivals:
    conversations = _conversations(load.prompts(seed=0), load.output_tokens)
    streams = [Exchange(turns[0], time.monotonic()) for turns in conversations]
    prompts = ServingLoad(load.model, _ARRIVALS, prompt_tokens, 1).prompts(seed=1)
    arrivals = []

    async def calm() -> None:
        await wait_for_frames(streams, _CALM_FRAMES + max(len(s.frame_times) for s in streams))

    async with (
        _served(load.model, launcher, ("--max-running", str(load.streams + 1)), folder) as target,
        anyio.create_task_group() as tasks,
    ):
        for stream in streams:
            tasks.start_soon(perform, target, stream, REQUEST_SECONDS)
        for turns in _conversations(prompts, 1):
            await calm()
            arrivals.append(await ask(target, turns[0]))
        await calm()
        ended = [stream for stream in streams if stream.ended]
        tasks.cancel_scope.cancel()
    if ended:
        raise BenchError(f"a stream ended before the prompts were read: {ended[0].error}")
    gaps = [
        gap
        for stream in streams
        for gap, ends in zip(stream.gaps, stream.frame_times[1:], strict=True)
        if ends > arrivals[0].planned
    ]
    return Arrivals([each.frame_times[0] - each.planned for each in arrivals], max(gaps))


def save_made_up_tokenizer(folder: Path, vocab_size: int) -> None:
    """A real one would have to be downloaded. Past the bytes, its tokens are short words."""
    letters = chain.from_iterable(product(string.ascii_lowercase, repeat=n) for n in count(1))
    words = ("Ġ" + "".join(word) for word in letters)
    tokens = islice(chain([_END], sorted(pre_tokenizers.ByteLevel.alphabet()), words), vocab_size)
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    tokenizer.add_special_tokens([_END])
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": _END}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


@asynccontextmanager
async def _served(
    model: Path, launcher: Sequence[str], flags: Sequence[str], folder: Path
) -> AsyncIterator[Target]:
    with tempfile.TemporaryDirectory() as tokenizer:
        save_made_up_tokenizer(Path(tokenizer), read_config(model).vocab_size)
        flags = ["--device", "cuda", "--load-format", "dummy", "--tokenizer", tokenizer, *flags]
        async with (
            server_process(launcher, str(model), flags, folder / "server.log") as (_, ready),
            remote(ready["url"], "websocket") as target,
        ):
            yield target


def _conversations(prompts: list[list[int]], output_tokens: int) -> Iterator[UserTurns]:
    fields = SAMPLING | {"ignore_eos": True}
    return ([UserTurn(prompt, output_tokens, fields)] for prompt in prompts)
