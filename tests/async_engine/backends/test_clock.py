import asyncio
import re
import time

import pytest

from headrace import AsyncEngine, LoadError, SamplingParams
from headrace.backends.clock import ClockDevice

pytestmark = pytest.mark.anyio


async def test_fake_device_takes_its_time_and_gives_the_same_tokens_in_any_batch(tiny_llama):
    params = SamplingParams(max_tokens=20, logprobs=1, prompt_logprobs=0)
    async with AsyncEngine(tiny_llama, device="fake:2", step_tokens=3) as engine:
        alone = await engine.generate([5, 6, 7, 8], params)
        assert engine.stats().stage_seconds.device == pytest.approx(21 * 0.002)
        same, other, constrained = await asyncio.gather(
            engine.generate([5, 6, 7, 8], params),
            engine.generate([5, 6, 7, 9], params),
            engine.generate([5], SamplingParams(regex="[a-f]{5}")),
        )
    assert alone.token_ids == same.token_ids != other.token_ids
    assert len(alone.logprobs) == 20
    assert re.fullmatch("[a-f]{5}", constrained.text)


@pytest.mark.parametrize(
    ("device", "milliseconds"), [("fake:1+8", 3 + 8), ("fake:1+8+0.25", 3 + 8 + 40 * 0.25)]
)
async def test_reading_a_prompt_takes_a_fixed_time_and_a_time_for_each_token(
    tiny_llama, device, milliseconds
):
    async with AsyncEngine(tiny_llama, device=device) as engine:
        await engine.generate([5] * 41, SamplingParams(max_tokens=3, ignore_eos=True))
        assert engine.stats().stage_seconds.device == pytest.approx(milliseconds / 1000)


async def test_a_long_prompt_beside_a_stream_pays_the_fixed_cost_only_a_few_times(tiny_llama):
    one = SamplingParams(max_tokens=1)
    async with (
        AsyncEngine(tiny_llama, device="fake:2+8+0.002") as engine,
        engine.stream([5] * 35, SamplingParams(max_tokens=900, ignore_eos=True)) as stream,
    ):
        for _ in range(3):
            await anext(stream)
        before = engine.stats()
        await engine.generate([6] * 900, one)
        after = engine.stats()

    seconds = after.stage_seconds.device - before.stage_seconds.device
    with_prefill = (seconds - 0.002 * (after.steps - before.steps) - 900 * 2e-6) / 0.008
    # Two probes, a third that was planned before the second landed, and the rest of the prompt.
    assert 1 <= round(with_prefill) <= 4


@pytest.mark.parametrize("device", ["fake:", "fake:2+", "fake+8", "fake:2+8+1+1", "cuda:0+8"])
def test_malformed_times_are_refused(tiny_llama, device):
    with pytest.raises(LoadError, match="device is"):
        AsyncEngine(tiny_llama, device=device)


async def test_no_step_lands_before_the_time_that_it_reports(tiny_llama, monkeypatch):
    receive, early_by = ClockDevice.receive, []

    async def noting(device):
        landed = await receive(device)
        early_by.append(landed.finished - time.monotonic())
        return landed

    monkeypatch.setattr(ClockDevice, "receive", noting)
    async with AsyncEngine(tiny_llama, device="fake:20") as engine:
        await engine.generate([5], SamplingParams(max_tokens=5))

    assert len(early_by) == 5
    assert max(early_by) < 0.001
