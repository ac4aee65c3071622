"""Generation that stays within the credit given."""

import pytest

from headrace import AsyncEngine, InvalidRequest, SamplingParams
from tests.support.fake_device import FakeDevice, until_idle, until_still

pytestmark = pytest.mark.anyio

PARAMS = SamplingParams(seed=1, max_tokens=30)


@pytest.fixture
async def engine(tiny_llama, monkeypatch):
    FakeDevice(slots=1).install(monkeypatch)
    async with AsyncEngine(tiny_llama) as engine:
        yield engine
        await until_idle(engine)


async def test_not_one_token_is_computed_past_the_credit(engine):
    async with engine.stream([5, 6, 7], PARAMS, window=4) as stream:
        token_ids = []
        for credit, total in ((0, 4), (1, 5), (0, 5), (9, 14)):
            stream.credit(credit)
            await until_still(engine)
            assert engine.stats().computed_tokens == 3 + total - 1
            if len(token_ids) < total:
                token_ids += (await anext(stream)).token_ids
            assert len(token_ids) == total
        stream.credit(1000)
        token_ids += [token async for delta in stream for token in delta.token_ids]
    assert token_ids == (await engine.generate([5, 6, 7], PARAMS)).token_ids


async def test_stream_without_credit_gives_its_place_to_another(engine):
    async with engine.stream([5, 6, 7], PARAMS, window=1) as stream:
        first = await anext(stream)
        other = await engine.generate([5, 6, 7], PARAMS)
        stream.credit(29)
        rest = [token async for delta in stream for token in delta.token_ids]
    assert first.token_ids + rest == other.token_ids


async def test_bad_window_or_credit_is_refused_by_name(engine):
    with pytest.raises(InvalidRequest, match="window is 0"):
        await engine.stream([5], window=0).__aenter__()
    async with engine.stream([5], window=1) as stream:
        with pytest.raises(InvalidRequest, match="tokens is -1"):
            stream.credit(-1)
