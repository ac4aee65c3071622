"""The local, the replicated and the metered engine keep the same promises."""

from contextlib import asynccontextmanager

import anyio
import pytest

from headrace import AsyncEngine, InvalidRequest, SamplingParams, Stats, Stream, Tokenizer
from headrace.api.served_model import ServedModel
from headrace.replicas.engine import ReplicatedEngine
from tests.support.fake_device import until
from tests.support.replicas import Loopback, loaded_tokenizer

pytestmark = pytest.mark.anyio

SHORT = SamplingParams(ignore_eos=True, max_tokens=6, n=2, seed=1)
ENDLESS = SamplingParams(ignore_eos=True)


def local(model):
    return AsyncEngine(model, device="fake:1")


def replicated(model):
    return ReplicatedEngine(str(model), [Loopback(model)], loaded_tokenizer(model))


@asynccontextmanager
async def metered(model):
    async with local(model) as engine:
        served = ServedModel(engine.model)
        served.attach(engine)
        yield served


@pytest.fixture(scope="module", params=[local, replicated, metered])
async def engine(request, tiny_llama):
    async with request.param(tiny_llama) as engine:
        yield engine


async def test_it_describes_itself_and_generates_as_a_local_one_does(engine, tiny_llama):
    async with local(tiny_llama) as reference:
        assert (engine.model, engine.ready) == (reference.model, True)
        assert engine.device.endswith(reference.device)
        assert engine.context_length == reference.context_length
        assert isinstance(engine.tokenizer, Tokenizer)
        assert isinstance(engine.stats(), Stats)
        assert await engine.generate("Once upon", SHORT) == await reference.generate(
            "Once upon", SHORT
        )
    with anyio.move_on_after(0.01) as waiting:
        await engine.wait_failed()
    assert waiting.cancelled_caught


async def read(stream, tokens):
    while stream.usage.completion_tokens < tokens:
        await anext(stream)


async def test_credit_extends_a_window_and_abort_gives_a_last_delta(engine):
    async with engine.stream([5], ENDLESS, window=2) as stream:
        assert isinstance(stream, Stream)
        with pytest.raises(InvalidRequest, match="tokens is -1"):
            stream.credit(-1)
        stream.credit(3)
        await read(stream, 5)
        stream.abort()
        assert [(d.token_ids, d.finish_reason) async for d in stream] == [([], "abort")]
        assert stream.usage.completion_tokens == 5


async def test_a_failed_stream_gives_what_was_made_and_then_the_error(engine):
    async with engine.stream([5], ENDLESS, window=3) as stream:
        await engine.generate([6], SHORT)  # More steps than the window allows the other.
        stream.fail(ValueError("enough"))
        assert len((await anext(stream)).token_ids) == 3
        with pytest.raises(ValueError, match="enough"):
            await anext(stream)
        await until(lambda: not engine.stats().held_blocks)


async def test_failing_wakes_a_reader_that_waits(engine):
    async def fail_it():
        await anyio.wait_all_tasks_blocked()
        stream.fail(ValueError("enough"))

    async with engine.stream([5], ENDLESS, window=1) as stream, anyio.create_task_group() as tasks:
        await read(stream, 1)
        tasks.start_soon(fail_it)
        with pytest.raises(ValueError, match="enough"):
            await anext(stream)


async def test_failing_a_finished_stream_changes_nothing(engine):
    async with engine.stream([5], SHORT) as stream:
        await read(stream, 12)
        stream.fail(ValueError("late"))
        assert [delta async for delta in stream] == []
