"""Requests that are refused before they are queued."""

import pytest

from headrace import AsyncEngine, InvalidRequest, SamplingParams
from headrace.chat.tokenizer import Tokenizer

pytestmark = pytest.mark.anyio

CONTEXT = 64
HUGE = "hello " * 1_000_000
ONE_TOKEN = SamplingParams(max_tokens=1)


@pytest.fixture(scope="module")
async def engine(tiny_llama):
    async with AsyncEngine(tiny_llama, context_length=CONTEXT, threads=1) as engine:
        yield engine


@pytest.fixture
def tokenized(monkeypatch):
    prompts = []

    def watch(name):
        real = getattr(Tokenizer, name)
        monkeypatch.setattr(
            Tokenizer, name, lambda self, prompt: prompts.append(name) or real(self, prompt)
        )

    watch("encode")
    watch("encode_conversation")
    return prompts


@pytest.mark.parametrize(
    ("prompt", "fields", "param"),
    [
        ([], {}, "prompt"),
        ([-1], {}, "prompt"),
        ([399], {}, "prompt"),  # The model has this row, but the tokenizer has no such token.
        ([1.5], {}, "prompt"),
        (None, {}, "prompt"),
        ("\ud800", {}, "prompt"),
        ([5] * CONTEXT, {}, "prompt"),
        ([5] * (CONTEXT + 1), {"max_tokens": 0}, "prompt"),
        ([{"role": "user"}], {}, "messages"),
        ([{"role": "user", "content": 5}], {}, "messages"),
        ([{"role": "user", "content": [7, {"text": None}]}, "stray"], {}, "messages"),
        ([{"role": "user", "content": "x" * CONTEXT}], {}, "messages"),
        ([5], {"max_tokens": CONTEXT}, "max_tokens"),
        ([5], {"min_tokens": CONTEXT}, "min_tokens"),
        ([5], {"logit_bias": {399: 1.0}}, "logit_bias"),
        ([5], {"stop_token_ids": [-1]}, "stop_token_ids"),
    ],
)
async def test_a_bad_request_is_refused_by_name_and_the_next_one_runs(
    engine, prompt, fields, param
):
    with pytest.raises(InvalidRequest, match=param) as refusal:
        await engine.generate(prompt, SamplingParams(**fields))
    assert refusal.value.param == param
    assert len((await engine.generate([5], ONE_TOKEN)).token_ids) == 1


async def test_params_of_another_type_are_refused(engine):
    with pytest.raises(InvalidRequest, match="params is a dict"):
        await engine.generate([5], {"max_tokens": 1})


@pytest.mark.parametrize(
    ("prompt", "param"),
    [
        (HUGE, "prompt"),
        ([{"role": "user", "content": HUGE}], "messages"),
        ([{"role": "user", "content": [{"type": "text", "text": HUGE}]}], "messages"),
        ([{"role": "user", "content": "hello " * 100}] * 1000, "messages"),
    ],
    ids=["text", "message", "part", "many messages"],
)
async def test_a_hopelessly_long_prompt_is_refused_unread(engine, tokenized, prompt, param):
    with pytest.raises(InvalidRequest, match=f"characters.*{CONTEXT} tokens") as refusal:
        await engine.generate(prompt, ONE_TOKEN)
    assert (refusal.value.param, tokenized) == (param, [])


async def test_a_prompt_with_more_characters_than_the_context_has_tokens_runs(engine, tokenized):
    result = await engine.generate("hello" + " hello" * (CONTEXT - 3), ONE_TOKEN)
    assert (result.usage.total_tokens, tokenized) == (CONTEXT, ["encode"])


async def test_without_max_tokens_the_output_fills_the_context(engine):
    result = await engine.generate([5] * 50, SamplingParams(ignore_eos=True))
    assert (result.usage.total_tokens, result.finish_reason) == (CONTEXT, "length")


async def test_a_request_that_could_not_finish_alone_in_the_pool_is_refused(tiny_llama):
    async with AsyncEngine(tiny_llama, kv_cache_bytes=40_000, threads=1) as engine:
        room = 16 * engine.stats().total_blocks
        with pytest.raises(InvalidRequest, match=f"the KV cache's {room} tokens"):
            await engine.generate([5] * room, ONE_TOKEN)
        assert (await engine.generate([5] * (room - 1), ONE_TOKEN)).usage.total_tokens == room
