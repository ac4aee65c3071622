"""Slow readers, aborts and failures of one request, on the fake device."""

from contextlib import AsyncExitStack

import anyio
import pytest

from headrace import AsyncEngine, GenerationError, SamplingParams
from headrace.chat.tokenizer import Tokenizer
from headrace.interface import MAX_UNREAD_TOKENS
from headrace.requests.waker import Waker
from headrace.text.stream import TextStream
from tests.support.fake_device import FAIL, FakeDevice, until, until_idle, until_still

pytestmark = pytest.mark.anyio

CURSED = 300


def greedy(max_tokens, **fields):
    return SamplingParams(temperature=0, max_tokens=max_tokens, **fields)


def ids_of(deltas):
    return [token_id for delta in deltas for token_id in delta.token_ids]


async def read_until_error(stream):
    deltas = []
    while True:
        try:
            deltas.append(await anext(stream))
        except GenerationError as error:
            return deltas, error


@pytest.mark.parametrize(("slots", "preemptions"), [(8, 0), (1, 1)])
async def test_a_slow_reader_pauses_only_itself(tiny_llama, monkeypatch, slots, preemptions):
    FakeDevice(slots=slots).install(monkeypatch)
    params = greedy(MAX_UNREAD_TOKENS + 50)
    async with AsyncEngine(tiny_llama) as engine:
        async with engine.stream([5, 6], params) as slow:
            fast = await engine.generate([5, 6], params)
            assert engine.stats().preemptions == preemptions
            deltas = [delta async for delta in slow]
        await until_idle(engine)
    # Besides those it was paused at, two steps' tokens were already on their way.
    assert MAX_UNREAD_TOKENS <= len(deltas[0].token_ids) <= MAX_UNREAD_TOKENS + 2
    assert ids_of(deltas) == fast.token_ids
    assert "".join(delta.text for delta in deltas) == fast.text


async def test_an_abort_in_any_state_ends_once_and_gives_every_block_back(tiny_llama, monkeypatch):
    device = FakeDevice(blocks=3, step_tokens=8).install(monkeypatch)
    states = set()
    async with AsyncEngine(tiny_llama) as engine:
        requests = [([5] * 12, 24), ([6] * 14, 6)]
        alone = [(await engine.generate(ids, greedy(count))).token_ids for ids, count in requests]
        for moment in range(36):
            await until_idle(engine)
            device.hold()
            preemptions = engine.stats().preemptions
            salted = [(ids, greedy(count, cache_salt=str(moment))) for ids, count in requests]
            async with AsyncExitStack() as streams:
                other = await streams.enter_async_context(engine.stream(*salted[0]))
                await until_still(engine)
                leaver = await streams.enter_async_context(engine.stream(*salted[1]))
                device.hold(after=moment)
                await until_still(engine)
                before = engine.stats()
                leaver.abort()
                leaver.abort()
                device.release()
                assert ids_of([delta async for delta in other]) == alone[0]
                [last] = [delta async for delta in leaver]
            assert last.token_ids == alone[1][: len(last.token_ids)]
            if last.finish_reason != "abort":
                states.add(last.finish_reason)
            elif before.waiting:
                states.add("preempted" if before.preemptions > preemptions else "queued")
            else:
                states.add("decoding" if last.token_ids else "reading its prompt")
        await until_idle(engine)
    assert states == {"queued", "reading its prompt", "decoding", "preempted", "length"}


async def test_an_abort_ends_every_choice_of_a_paused_request(tiny_llama, monkeypatch):
    FakeDevice().install(monkeypatch)
    async with AsyncEngine(tiny_llama) as engine, engine.stream([5], greedy(900, n=2)) as stream:
        await until(lambda: engine.stats().steps >= MAX_UNREAD_TOKENS)
        await until_still(engine)
        stream.abort()
        await until_idle(engine)
        deltas = [delta async for delta in stream]
    assert [(delta.index, delta.finish_reason) for delta in deltas] == [(0, "abort"), (1, "abort")]
    assert stream.usage.completion_tokens == len(ids_of(deltas))


async def test_a_failed_row_fails_its_own_request_after_what_it_had_made(tiny_llama, monkeypatch):
    FakeDevice({(5,): [70, 71, FAIL]}).install(monkeypatch)
    async with AsyncEngine(tiny_llama) as engine, engine.stream([5], greedy(9)) as failing:
        assert len((await engine.generate([6], greedy(9))).token_ids) == 9
        deltas, error = await read_until_error(failing)
        await until_idle(engine)
    assert ids_of(deltas) == [70, 71]
    assert "not finite" in str(error)


@pytest.mark.parametrize("fields", [{}, {"logprobs": 1}, {"n": 2}], ids=str)
async def test_an_exception_in_text_work_fails_that_request_alone(tiny_llama, monkeypatch, fields):
    device = FakeDevice({(5,): [70, 71, CURSED]}).install(monkeypatch)
    device.hold()
    token_bytes, cause = Tokenizer.token_bytes, ValueError("no such token")

    def fail_on_one(self, token_id):
        if token_id == CURSED:
            raise cause
        return token_bytes(self, token_id)

    monkeypatch.setattr(Tokenizer, "token_bytes", fail_on_one)
    # One that an earlier test's engine still holds would know that token's bytes already.
    monkeypatch.setattr("headrace.chat.tokenizer._in_use", {})
    async with AsyncEngine(tiny_llama) as engine:
        async with (
            engine.stream([6], greedy(200)) as neighbour,
            engine.stream([5], greedy(9, **fields)) as failing,
        ):
            device.release()
            assert len(ids_of([delta async for delta in neighbour])) == 200
            deltas, error = await read_until_error(failing)
        await until_idle(engine)
        assert engine.ready
    assert error.__cause__ is cause
    assert len(deltas) == fields.get("n", 1)
    for delta in deltas:
        assert (delta.token_ids, delta.text, delta.finish_reason) == ([70, 71], "CD", None)
        assert delta.logprobs is None or len(delta.logprobs) == 2


@pytest.mark.parametrize("abort", [True, False], ids=["aborted", "at its length"])
async def test_an_exception_in_the_last_text_still_frees_the_request(
    tiny_llama, monkeypatch, abort
):
    device = FakeDevice().install(monkeypatch)
    monkeypatch.setattr(TextStream, "flush", lambda _: 1 / 0)
    device.hold()
    async with AsyncEngine(tiny_llama) as engine, engine.stream([5], greedy(3, n=2)) as stream:
        if abort:
            stream.abort()
        device.release()
        deltas, error = await read_until_error(stream)
        await until_idle(engine)
    assert isinstance(error.__cause__, ZeroDivisionError)
    assert not any(delta.finish_reason for delta in deltas)


async def test_a_reader_that_always_has_a_delta_lets_other_tasks_run(tiny_llama, monkeypatch):
    FakeDevice().install(monkeypatch)
    turns = []

    async def take_a_turn():
        turns.append("other")

    async with AsyncEngine(tiny_llama) as engine, engine.stream([5], greedy(1, n=8)) as stream:
        await until(lambda: engine.stats().steps)
        await until_still(engine)
        async with anyio.create_task_group() as tasks:
            async for _ in stream:
                turns.append("reader")
                tasks.start_soon(take_a_turn)
    assert turns == ["reader", "other"] * 8


async def test_a_cancelled_read_loses_no_delta(tiny_llama, monkeypatch):
    FakeDevice().install(monkeypatch)
    async with AsyncEngine(tiny_llama) as engine, engine.stream([5], greedy(4)) as stream:
        await until(lambda: engine.stats().steps == 4)
        with anyio.CancelScope() as scope:
            scope.cancel()
            await anext(stream)
        assert scope.cancelled_caught
        assert len(ids_of([delta async for delta in stream])) == 4


@pytest.mark.parametrize("how", ["abort", "fail"])
async def test_tokens_that_wait_for_a_visit_are_not_lost_at_an_early_end(
    tiny_llama, monkeypatch, how
):
    device = FakeDevice().install(monkeypatch)
    async with AsyncEngine(tiny_llama) as engine:
        whole = await engine.generate([5, 6], greedy(9))
        monkeypatch.setattr(Waker, "note", lambda *_: None)
        device.hold(after=5)
        async with engine.stream([5, 6], greedy(9)) as stream:
            await until(lambda: engine.stats().steps == 9 + 5)
            stream.abort() if how == "abort" else stream.fail(GenerationError("gone"))
            assert (await anext(stream)).token_ids == whole.token_ids[:5]
        device.release()
