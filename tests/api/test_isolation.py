"""One request's trouble, a failure or a reader that stalls, stays its own."""

import math

import aiohttp
import anyio
import msgspec
import openai
import pytest
import torch

from headrace import AsyncEngine
from tests.support.models import random_model, save_model
from tests.support.server import LAST_EVENTS, async_read_until, serving, strict_json

pytestmark = pytest.mark.anyio

POISON = 300
"""A token whose embedding is NaN, so that a prompt which holds it fails."""
SHORT = {"prompt": [1, 301], "temperature": 0, "logit_bias": {POISON: -100}, "ignore_eos": True}

# Several times what the buffers of a loopback connection hold.
CHOICES, TOKENS = 32, 1000
HUGE = SHORT | {"return_token_ids": True}


@pytest.fixture(scope="module")
async def engine(tmp_path_factory):
    model = random_model(tie_word_embeddings=False)
    with torch.no_grad():
        model.get_input_embeddings().weight[POISON] = math.nan
    async with AsyncEngine(save_model(tmp_path_factory.mktemp("poisoned"), model)) as engine:
        yield engine


@pytest.fixture(scope="module")
async def url(engine):
    async with serving(engine) as url:
        yield url


@pytest.fixture(scope="module")
async def sdk(url):
    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0) as sdk:
        yield sdk


async def complete(sdk, stream=False, **fields):
    body = SHORT | {"max_tokens": 4} | fields
    return await sdk.completions.create(model=None, prompt=None, stream=stream, extra_body=body)


async def test_a_failed_completion_is_an_error_whole_or_streamed(sdk):
    before = await complete(sdk)

    with pytest.raises(openai.InternalServerError) as whole:
        await complete(sdk, prompt=[1, POISON])
    chunks = await complete(sdk, stream=True, prompt=[1, POISON])
    with pytest.raises(openai.APIError) as streamed:
        await anext(chunks)

    assert whole.value.code == streamed.value.code == "generation_failed"
    assert (await complete(sdk)).choices == before.choices


async def test_a_failed_response_ends_once_and_its_lane_goes_on(sdk):
    create = SHORT | {"type": "response.create", "max_output_tokens": 4}
    async with sdk.responses.connect() as socket:
        await socket.send(create | {"prompt": [1, POISON]})
        await socket.send(create)
        failed, following = await async_read_until(socket), await async_read_until(socket)

    assert (failed[-1].type, failed[-1].response.error.code) == ("response.failed", "server_error")
    assert following[0].type == "response.created"
    assert following[-1].response.usage.output_tokens == 4


async def wait_until_others_are_paused(engine, sdk):
    """They are once they have begun, and a whole request passes with no token but its own."""
    while not engine.stats().running:
        await anyio.sleep(0.005)
    while True:
        before = engine.stats().computed_tokens
        usage = (await complete(sdk)).usage
        if engine.stats().computed_tokens - before < usage.total_tokens:
            break
    assert engine.stats().running + engine.stats().waiting > 0


async def test_an_unread_event_stream_pauses_alone_and_loses_nothing(engine, url, sdk):
    body = HUGE | {"n": CHOICES, "max_tokens": TOKENS, "logprobs": 20, "stream": True}
    async with aiohttp.ClientSession() as http, http.post(f"{url}/v1/completions", json=body) as r:
        await wait_until_others_are_paused(engine, sdk)
        *frames, _done, _ = (await r.read()).split(b"\n\n")

    received = [[] for _ in range(CHOICES)]
    for frame in frames:
        [piece] = strict_json(frame.removeprefix(b"data: "))["choices"]
        received[piece["index"]] += piece["token_ids"]
    [alone] = (await complete(sdk, max_tokens=TOKENS, return_token_ids=True)).choices
    assert received == [alone.token_ids] * CHOICES


class Event(msgspec.Struct):
    """Skips the megabytes of logprobs, which are only there to fill the buffers."""

    type: str
    stream_id: str
    token_ids: list[int] = []


async def test_an_unread_socket_pauses_alone_and_loses_nothing(engine, url, sdk):
    create = HUGE | {"type": "response.create", "max_output_tokens": TOKENS, "top_logprobs": 20}
    received = {str(lane): [] for lane in range(CHOICES // 2)}
    async with aiohttp.ClientSession() as http, http.ws_connect(f"{url}/v1/responses") as socket:
        for lane in received:
            await socket.send_json(create | {"stream_id": lane})
        await wait_until_others_are_paused(engine, sdk)
        decode = msgspec.json.Decoder(Event).decode
        for _ in received:
            while (event := decode(await socket.receive_str())).type not in LAST_EVENTS:
                received[event.stream_id] += event.token_ids

    [alone] = (await complete(sdk, max_tokens=TOKENS, return_token_ids=True)).choices
    assert list(received.values()) == [alone.token_ids] * len(received)
