"""A whole engine over a fake device that has recurrent state."""

import pytest

from headrace import AsyncEngine, SamplingParams
from tests.support.fake_device import FakeDevice, until_idle

pytestmark = pytest.mark.anyio

PROMPT = list(range(3, 103))


def sampled(max_tokens, n=1):
    return SamplingParams(temperature=1, seed=1, max_tokens=max_tokens, n=n, ignore_eos=True)


async def converse(engine):
    """Choices, a turn that continues one of them, a barge-in, and a turn that drops the reply."""
    first = await engine.generate(PROMPT, sampled(70, n=3))
    longer = [*PROMPT, *first.choices[1].token_ids, 5, 6]
    heard = []
    async with engine.stream(longer, sampled(200), window=60) as stream:
        async for delta in stream:
            heard += delta.token_ids
            if len(heard) == 60:
                break
    interrupted = await engine.generate([*longer, *heard[:50], 7, 8], sampled(5))
    rewritten = await engine.generate([*PROMPT[:-3], *[9] * 30], sampled(5))
    await until_idle(engine)
    outputs = [each.token_ids for each in (*first.choices, interrupted, rewritten)]
    return outputs, [each.usage.cached_tokens for each in (first, stream, interrupted, rewritten)]


@pytest.mark.parametrize("overlap", [True, False])
async def test_a_conversation_gets_the_same_tokens_from_any_pool(tiny_llama, monkeypatch, overlap):
    outputs, cached = {}, {}
    for snapshots in (None, 0, 1, 16):
        FakeDevice(snapshots=snapshots).install(monkeypatch)
        async with AsyncEngine(tiny_llama, load_format="dummy", overlap=overlap) as engine:
            outputs[snapshots], cached[snapshots] = await converse(engine)
    assert outputs[0] == outputs[1] == outputs[16] == outputs[None]
    assert cached[None] == [0, 160, 208, 96]
    assert cached[16] == [0, 128, 192, 96]
    assert cached[0] == [0, 0, 0, 0]


@pytest.mark.parametrize(
    ("snapshots", "speculate", "says_so"), [(0, True, True), (0, False, False), (None, True, False)]
)
async def test_the_description_that_is_logged_says_that_speculation_is_off(
    tiny_llama, monkeypatch, snapshots, speculate, says_so
):
    FakeDevice(snapshots=snapshots).install(monkeypatch)
    async with AsyncEngine(tiny_llama, load_format="dummy", speculate=speculate) as engine:
        assert ("speculation is off" in engine.device) == says_so
