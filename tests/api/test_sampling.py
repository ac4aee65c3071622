"""Each sampling field does on the wire what it does in the library."""

import json
import shutil
from dataclasses import dataclass
from dataclasses import fields as fields_of

import pytest
from openai import AsyncOpenAI

from headrace import AsyncEngine, SamplingParams
from headrace.api.sampling import WIRE_FIELDS, sampling_params
from tests.support.server import async_read_until, deltas_of, serving

pytestmark = pytest.mark.anyio

PROMPT = [1, 300, 301, 302]
EOS, A, B = 2, 260, 261
PLAIN = {"temperature": 1, "seed": 1, "max_tokens": 24, "ignore_eos": True}
REPEATING = PLAIN | {"logit_bias": {A: 9, B: 9}}
ENDING = PLAIN | {"logit_bias": {EOS: 100}, "ignore_eos": False}

# Each field, a value for it, and a request on which that value makes a difference.
CASES = [
    ("temperature", 0.3, PLAIN),
    ("top_k", 3, PLAIN),
    ("top_p", 0.2, PLAIN),
    ("min_p", 0.5, PLAIN),
    ("seed", 2, PLAIN),
    ("max_tokens", 5, PLAIN),
    ("logit_bias", {A: 100}, PLAIN),
    ("repetition_penalty", 50, REPEATING),
    ("presence_penalty", 2, REPEATING),
    ("frequency_penalty", 2, REPEATING),
    ("stop", ["ab", "ba"], REPEATING),
    ("stop_token_ids", [B], REPEATING),
    ("min_tokens", 3, ENDING),
    ("ignore_eos", True, ENDING),
    ("skip_special_tokens", False, ENDING | {"ignore_eos": True}),
    ("detokenize", False, PLAIN),
    ("processed_logprobs", True, REPEATING),
]


@pytest.fixture(scope="module")
async def engine(tiny_llama):
    async with AsyncEngine(tiny_llama, device="cpu") as engine:
        yield engine


@pytest.fixture(scope="module")
async def sdk(engine):
    async with serving(engine) as url, AsyncOpenAI(base_url=f"{url}/v1", api_key="unused") as sdk:
        yield sdk


async def from_library(engine, fields, prompt=PROMPT):
    result = await engine.generate(prompt, SamplingParams(logprobs=1, **fields))
    return result.text, result.token_ids, [record.logprob for record in result.logprobs]


async def from_completions(sdk, fields):
    body = fields | {"return_token_ids": True}
    reply = await sdk.completions.create(model=None, prompt=PROMPT, logprobs=1, extra_body=body)
    [choice] = reply.choices
    return choice.text, choice.token_ids, choice.logprobs.token_logprobs


async def from_websocket(sdk, fields):
    request = {"type": "response.create", "prompt": PROMPT, "top_logprobs": 1, **fields}
    request |= {"max_output_tokens": request.pop("max_tokens", None), "return_token_ids": True}
    async with sdk.responses.connect() as socket:
        await socket.send(request)
        deltas = deltas_of(await async_read_until(socket))
    return (
        "".join(event.delta for event in deltas),
        [token for event in deltas for token in event.token_ids],
        [entry.logprob for event in deltas for entry in event.logprobs],
    )


@pytest.mark.parametrize(("name", "value", "base"), CASES, ids=[case[0] for case in CASES])
async def test_a_field_reaches_the_engine_from_both_routes(engine, sdk, name, value, base):
    fields = base | {name: value}
    expected = await from_library(engine, fields)

    assert expected != await from_library(engine, base)
    assert await from_completions(sdk, fields) == expected
    assert await from_websocket(sdk, fields) == expected


@pytest.mark.parametrize(("name", "value", "base"), CASES, ids=[case[0] for case in CASES])
async def test_a_field_reaches_the_engine_from_chat(engine, sdk, name, value, base):
    fields, messages = base | {name: value}, [{"role": "user", "content": "hello"}]
    expected = await from_library(engine, fields, messages)

    reply = await sdk.chat.completions.create(
        model=None, messages=messages, logprobs=True, extra_body=fields | {"return_token_ids": True}
    )

    [choice] = reply.choices
    logprobs = [entry.logprob for entry in choice.logprobs.content]
    assert (choice.message.content, choice.token_ids, logprobs) == expected
    assert expected != await from_library(engine, base, messages)


async def test_choices_and_their_alternatives_equal_the_librarys(engine, sdk):
    fields = PLAIN | {"n": 3, "logprobs": 4, "prompt_logprobs": 0}
    expected = await engine.generate(PROMPT, SamplingParams(**fields))

    body = fields | {"return_tokens_as_token_ids": True}
    reply = await sdk.completions.create(model=None, prompt=PROMPT, extra_body=body)

    assert len({choice.text for choice in reply.choices}) == 3
    for choice, own in zip(reply.choices, expected.choices, strict=True):
        assert choice.logprobs.top_logprobs == [
            {f"token_id:{each.token_id}": each.logprob for each in (record, *record.top)}
            for record in own.logprobs
        ]
        assert choice.prompt_logprobs[1:] == [
            {
                str(each.token_id): {
                    "logprob": each.logprob,
                    "rank": each.rank,
                    "decoded_token": None,
                }
            }
            for each in own.prompt_logprobs[1:]
        ]


async def test_unset_fields_come_from_the_generation_config(engine, tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    settings = {"temperature": 0.4, "top_k": 5}
    config = settings | {"do_sample": True, "max_new_tokens": 12}
    (folder / "generation_config.json").write_text(json.dumps(config))
    unset = {"seed": 1, "ignore_eos": True, "processed_logprobs": True}
    expected = await from_library(engine, unset | settings | {"max_tokens": 12})

    async with (
        AsyncEngine(folder, device="cpu") as configured,
        serving(configured) as url,
        AsyncOpenAI(base_url=f"{url}/v1", api_key="unused") as sdk,
    ):
        assert await from_completions(sdk, unset) == expected
        assert await from_websocket(sdk, unset) == expected


def test_a_new_field_stays_off_the_wire_until_it_is_listed(monkeypatch):
    @dataclass(frozen=True, slots=True, kw_only=True)
    class MoreParams(SamplingParams):
        private: int = 0

    monkeypatch.setattr("headrace.api.sampling.SamplingParams", MoreParams)

    assert sampling_params({"private": 7, "top_k": 3}) == MoreParams(top_k=3)
    assert set(WIRE_FIELDS) < {field.name for field in fields_of(SamplingParams)}
