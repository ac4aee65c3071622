"""The native CPU device goes on working while the host makes text."""

import select
import time

import anyio
import pytest

from headrace import AsyncEngine, SamplingParams
from headrace.backends.cpu.device import CpuDevice
from headrace.requests.choice import Choice
from tests.support import SMOLLM

pytestmark = pytest.mark.anyio

TOKENS = 12
PENALTIES = {"repetition_penalty": 1.3, "presence_penalty": 0.5, "frequency_penalty": 1.0}
FIELDS = {"plain": {}, "penalised": PENALTIES, "constrained": {"regex": "[a-z]{200}"}}


class Gate:
    """Holds the text work of each step, and with it the loop, until the next sample is done."""

    def __init__(self, monkeypatch):
        self.queued = 0
        self.next_sample_done = []
        self.held = []
        self.landed = []
        enqueue_sample, receive = CpuDevice.enqueue_sample, CpuDevice.receive
        catch_up = Choice.catch_up

        def counting_sample(device, *args):
            self.queued += 1
            self.doorbell = device._queue.doorbell
            enqueue_sample(device, *args)

        async def noting_receive(device):
            self.landed.append(await receive(device))
            return self.landed[-1]

        def held_catch_up(choice):
            self._hold()
            catch_up(choice)

        monkeypatch.setattr(CpuDevice, "enqueue_sample", counting_sample)
        monkeypatch.setattr(CpuDevice, "receive", noting_receive)
        monkeypatch.setattr(Choice, "catch_up", held_catch_up)

    def _hold(self):
        started = time.monotonic()
        # A sample that is not queued by now never will be, for the loop stands still.
        patience = 30 if self.queued > len(self.landed) else 0.005
        self.next_sample_done.append(bool(select.select([self.doorbell], [], [], patience)[0]))
        self.held.append((started, time.monotonic()))


async def generate(model, fields, **options):
    params = SamplingParams(seed=1, max_tokens=TOKENS, ignore_eos=True, **fields)
    async with AsyncEngine(model, device="cpu", **options) as engine:
        assert engine.device.startswith("cpu (")
        await engine.generate("hello world", params)
        return engine.stats().stage_seconds


@pytest.mark.parametrize("fields", FIELDS.values(), ids=FIELDS)
async def test_a_sample_finishes_while_the_text_before_it_is_held(tiny_llama, monkeypatch, fields):
    gate = Gate(monkeypatch)
    await generate(tiny_llama, fields, threads=1)
    assert gate.next_sample_done == [True] * (TOKENS - 1) + [False]


@pytest.mark.parametrize("fields", FIELDS.values(), ids=FIELDS)
async def test_without_overlap_no_step_starts_until_the_text_is_made(
    tiny_llama, monkeypatch, fields
):
    gate = Gate(monkeypatch)
    seconds = await generate(tiny_llama, fields, threads=1, overlap=False)
    assert gate.next_sample_done == [False] * TOKENS
    for (_, released), following in zip(gate.held, gate.landed[1:], strict=False):
        assert following.started >= released
    assert seconds.overlapped == 0


async def test_text_overlaps_the_device_while_drafts_are_checked(tiny_llama, monkeypatch):
    gate = Gate(monkeypatch)
    await generate(tiny_llama, {"logit_bias": {260: 100}}, threads=1, speculate=True)
    assert len(gate.landed) < TOKENS
    assert gate.next_sample_done == [True] * (len(gate.landed) - 1) + [False]


async def test_stage_timings_show_the_overlap_on_a_real_model(monkeypatch):
    gate, witnessed = Gate(monkeypatch), 0
    params = SamplingParams(seed=1, max_tokens=TOKENS, ignore_eos=True)
    async with AsyncEngine(SMOLLM, device="cpu") as engine:
        # On a busy machine, every step of a reply may be over before the host wakes.
        with anyio.fail_after(120):
            while not witnessed:
                await engine.generate("hello", params)
                witnessed = sum(
                    max(0, min(released, following.finished) - max(held, following.started))
                    for (held, released), following in zip(gate.held, gate.landed[1:], strict=False)
                )
        seconds = engine.stats().stage_seconds

    assert witnessed <= seconds.overlapped <= min(seconds.output, seconds.device)
    assert min(seconds.schedule, seconds.forward, seconds.sample) > 0
