import asyncio
from contextlib import asynccontextmanager

import aiohttp
import pytest
from prometheus_client import REGISTRY
from prometheus_client.parser import text_string_to_metric_families

from headrace import AsyncEngine, Delta, Usage
from headrace.api.app import listening
from headrace.api.metrics.idle_share import IdleShare
from headrace.api.metrics.metered_stream import MeteredStream
from headrace.api.metrics.tally import Tally
from headrace.api.served_model import ServedModel
from tests.support.fake_device import FAIL, FakeDevice, until, until_idle
from tests.support.server import serving

pytestmark = pytest.mark.anyio

PROMPT = list(range(10, 50))
PHASES = ("queue", "prefill", "decode")


class Scrape:
    def __init__(self, text):
        families = text_string_to_metric_families(text)
        self.samples = [sample for family in families for sample in family.samples]

    def __getitem__(self, name):
        [value] = [sample.value for sample in self.samples if sample.name == name]
        return value

    def by(self, label, name):
        return {each.labels[label]: each.value for each in self.samples if each.name == name}

    @property
    def endings(self):
        counts = self.by("finished_reason", "vllm:request_success_total")
        return {reason: count for reason, count in counts.items() if count}


class Client:
    def __init__(self, session, engine=None):
        self.session, self.engine = session, engine

    async def complete(self, prompt, **fields):
        body = {"prompt": prompt, "ignore_eos": True, **fields}
        async with self.session.post("/v1/completions", json=body) as reply:
            return await reply.json()

    async def scrape(self):
        async with self.session.get("/metrics", raise_for_status=True) as reply:
            assert reply.content_type == "text/plain"
            return Scrape(await reply.text())


@pytest.fixture
def serve(tiny_llama, monkeypatch):
    @asynccontextmanager
    async def serve(device):
        device.install(monkeypatch)
        async with (
            AsyncEngine(tiny_llama) as engine,
            serving(engine) as url,
            aiohttp.ClientSession(url) as session,
        ):
            yield Client(session, engine)

    return serve


async def test_tokens_and_cache_hits_add_up_over_http_and_the_websocket(serve):
    async with serve(FakeDevice({(7, 8): [20, 21]})) as client:
        await client.complete(PROMPT, max_tokens=5, n=2)
        await client.complete([7, 8], stop_token_ids=[21])
        await client.complete([9], max_tokens=0)
        async with client.session.ws_connect("/v1/responses") as socket:
            create = {"type": "response.create", "prompt": PROMPT, "max_output_tokens": 3}
            await socket.send_json(create)
            while (await socket.receive_json())["type"] != "response.incomplete":
                pass
        assert "error" in await client.complete(PROMPT, top_p=7)
        scrape = await client.scrape()

    assert scrape["vllm:prompt_tokens_total"] == 40 + 2 + 1 + 40
    assert scrape["vllm:prefix_cache_queries_total"] == 40 + 2 + 1 + 40
    assert scrape["vllm:prefix_cache_hits_total"] == 32
    assert scrape["vllm:generation_tokens_total"] == 5 + 5 + 2 + 3
    assert scrape.endings == {"length": 4, "stop": 1}
    assert scrape["vllm:time_to_first_token_seconds_count"] == 4
    assert scrape["vllm:request_time_per_output_token_seconds_count"] == 4
    assert scrape["vllm:e2e_request_latency_seconds_count"] == 5
    assert scrape["vllm:request_prompt_tokens_sum"] == 3 * 40 + 2 + 1
    assert scrape["vllm:request_max_num_generation_tokens_sum"] == 5 + 2 + 0 + 3
    phases = [scrape[f"vllm:request_{each}_time_seconds_sum"] for each in PHASES]
    assert min(phases) > 0
    assert sum(phases) == pytest.approx(scrape["vllm:e2e_request_latency_seconds_sum"])
    lengths = scrape.by("le", "vllm:request_generation_tokens_bucket")
    assert [lengths[bound] for bound in ("1.0", "2.0", "5.0", "+Inf")] == [1, 2, 5, 5]


async def test_the_queue_and_a_running_request_show_before_anything_ends(serve):
    device = FakeDevice(blocks=20, slots=1)
    device.hold(after=3)
    async with serve(device) as client:
        stats = client.engine.stats
        requests = [asyncio.create_task(client.complete(PROMPT)) for _ in range(3)]
        await until(lambda: (stats().steps, stats().waiting) == (3, 2))
        busy = await client.scrape()
        for request in requests:
            request.cancel()
        await until(lambda: not (stats().running or stats().waiting))
        device.release()
        await until_idle(client.engine)
        left = await client.scrape()

    assert (busy["vllm:num_requests_running"], busy["vllm:num_requests_waiting"]) == (1, 2)
    assert busy["vllm:kv_cache_usage_perc"] == 3 / 20
    assert (busy["vllm:generation_tokens_total"], busy.endings) == (3, {})
    [config] = [each.labels for each in busy.samples if each.name == "vllm:cache_config_info"]
    assert (config["block_size"], config["num_gpu_blocks"]) == ("16", "20")
    assert (config["model_name"], config["engine"]) == (client.engine.model, "0")
    assert left.endings == {"abort": 3}
    assert left["vllm:prefix_cache_queries_total"] == 40
    assert left.by("state", "headrace:kv_cache_blocks") == {"held": 0, "cached": 2, "free": 18}


async def test_preemptions_and_times_are_the_engines_own(serve):
    async with serve(FakeDevice(blocks=4, step_seconds=0.001)) as client:
        await client.complete([[5], [6]], max_tokens=50)
        await until_idle(client.engine)
        scrape, stats = await client.scrape(), client.engine.stats()

    seconds = stats.stage_seconds
    assert scrape["vllm:num_preemptions_total"] == stats.preemptions > 0
    assert scrape["vllm:generation_tokens_total"] == 100
    assert scrape["headrace:computed_tokens_total"] == stats.computed_tokens > 100
    assert scrape["headrace:steps_total"] == stats.steps
    assert scrape["headrace:device_seconds_total"] == pytest.approx(stats.steps * 0.001)
    stages = scrape.by("stage", "headrace:stage_seconds_total")
    assert stages.keys() == {"schedule", "forward", "sample", "output"}
    assert (stages["forward"], stages["sample"]) == (seconds.forward, seconds.sample)
    busy_share = seconds.device / scrape["headrace:engine_seconds_total"]
    assert scrape["headrace:device_idle_ratio"] == pytest.approx(1 - busy_share)


async def test_a_failed_request_counts_once_as_an_error(serve):
    async with serve(FakeDevice({(7, 8): [20, FAIL]})) as client:
        assert (await client.complete([7, 8]))["error"]["code"] == "generation_failed"

        assert (await client.scrape()).endings == {"error": 1}


async def test_a_loading_server_answers_from_a_registry_of_its_own():
    async with (
        listening(ServedModel('a "b"\\'), "127.0.0.1", 0) as url,
        aiohttp.ClientSession(url) as session,
    ):
        scrape = await Client(session).scrape()

    assert scrape.by("model_name", "headrace:ready") == {'a "b"\\': 0}
    assert scrape["vllm:generation_tokens_total"] == 0
    assert not scrape.by("engine", "vllm:num_requests_waiting")
    assert not [family for family in REGISTRY.collect() if ":" in family.name]


class Replay:
    """A stream of (time, delta), and the clock that goes with it."""

    prompt_token_ids, usage, credit, abort = (1, 2), Usage(2, 0, 0), None, None

    def __init__(self, *timeline):
        self._timeline = list(timeline)
        self.now = 100.25

    def seconds_unseated(self, index):
        return [0.25, 1.25, None][index]

    async def __anext__(self):
        if not self._timeline:
            raise StopAsyncIteration
        self.now, delta = self._timeline.pop(0)
        return delta


async def test_each_choice_is_timed_on_its_own(monkeypatch):
    replay = Replay(
        (102, Delta(0, "", [5])),
        (103, Delta(1, "", [5])),
        (103, Delta(0, "", [5])),
        (110, Delta(0, "", [5, 5, 5], finish_reason="length")),
        (120, Delta(1, "", [], finish_reason="abort")),
        (130, Delta(2, "", [], finish_reason="abort")),
    )
    monkeypatch.setattr("headrace.api.metrics.metered_stream.monotonic", lambda: replay.now)
    tally = Tally()

    assert len([delta async for delta in MeteredStream(replay, 3, tally, started=100)]) == 6

    gaps = tally.gaps
    assert {gaps.bounds[at]: n for at, n in enumerate(gaps.counts) if n} == {1: 1, 7.5: 1}
    assert (gaps.sum, tally.first_token.sum) == (1 + 7, 2 + 3)
    assert (tally.mean_gaps.sum, tally.durations.sum) == (8 / 4, 10 + 20 + 30)
    assert tally.queue_times.sum == 0.5 + 1.5 + 30
    assert (tally.prefill_times.sum, tally.decode_times.sum) == (1.5 + 1.5, 8 + 17)
    assert (sum(tally.longest_outputs.counts), tally.longest_outputs.sum) == (1, 5)


def test_the_idle_share_forgets_old_work_however_often_it_is_asked():
    share = IdleShare()

    readings = [share.at(uptime, busy=min(uptime, 30)) for uptime in range(1, 51)]

    assert [readings[second - 1] for second in (30, 40, 50)] == [0, 1, 1]
    assert readings[35 - 1] == pytest.approx(5 / 15)
    assert share.at(uptime=4, busy=1) == 0.75
