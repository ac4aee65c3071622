"""On the native CPU device, nothing but the request decides its tokens and their logprobs."""

import random
from dataclasses import replace

import pytest

from headrace import AsyncEngine, SamplingParams
from headrace.backends.cpu.library import best_instruction_set
from headrace.backends.cpu.memory import block_bytes
from headrace.cache.block_pool import BLOCK_SIZE, blocks_for
from headrace.model.config import read_config
from headrace.model.families import FAMILIES
from headrace.model.files import find_model
from tests.support import SMOLLM
from tests.support.fake_device import together
from tests.support.models import random_model, save_model

pytestmark = pytest.mark.anyio

PROMPT_LENGTHS = (17, 21, 30, 35)
GREEDY = SamplingParams(temperature=0, max_tokens=20, ignore_eos=True, logprobs=2)
SEEDED = replace(GREEDY, temperature=0.9, top_p=0.95, top_k=100, seed=7)
PENALTIES = {"repetition_penalty": 1.3, "frequency_penalty": 1.0}
PARAMS = (GREEDY, SEEDED, replace(GREEDY, **PENALTIES), replace(SEEDED, **PENALTIES))
REQUESTS = [
    (random.Random(length).choices(range(3, 350), k=length), params)
    for length, params in zip(PROMPT_LENGTHS, PARAMS, strict=True)
]


# Between them, they have experts and both kinds of recurrent state.
QUICK = ("llama", "qwen3_5_moe_text", "lfm2")
TINY = [
    pytest.param(name, marks=() if name in QUICK else pytest.mark.families) for name in FAMILIES
]


@pytest.fixture(scope="module", params=[*TINY, "real"])
def model(request, tmp_path_factory):
    if request.param == "real":
        return SMOLLM
    # With a tied head, random weights would only repeat the last token.
    tiny = random_model(request.param, tie_word_embeddings=False)
    return str(save_model(tmp_path_factory.mktemp("model"), tiny))


@pytest.fixture(scope="module")
async def engine(model):
    async with open_engine(model) as engine:
        yield engine


@pytest.fixture(scope="module")
async def alone(engine):
    assert engine.device.startswith(f"cpu ({best_instruction_set()}")
    results = [await engine.generate(*request) for request in REQUESTS]
    assert all(len(set(result.token_ids)) > 1 for result in results)
    assert not any(result.usage.cached_tokens for result in results)
    return outcomes(results)


def open_engine(model, **options):
    # Threads that wait for each other cost a tiny model more than they give it.
    threads = None if model == SMOLLM else 1
    return AsyncEngine(model, device="cpu", **{"threads": threads} | options)


def description_of(model):
    return read_config(find_model(model, None, lambda _: None))


def outcomes(results):
    """Logprobs too, since they show a changed bit long before a token does."""
    return [(result.token_ids, result.text, result.logprobs) for result in results]


async def test_in_a_crowd(engine, alone):
    strangers = [([9] * length, SamplingParams(max_tokens=length)) for length in (1, 5, 12)]
    uncached = [(prompt, replace(params, cache_salt="crowd")) for prompt, params in REQUESTS]
    steps = engine.stats().steps
    results = await together(engine, strangers + uncached)
    assert engine.stats().steps - steps < len(REQUESTS) * GREEDY.max_tokens
    assert outcomes(results[len(strangers) :]) == alone


async def test_from_the_prefix_cache(model, engine, alone):
    results = await together(engine, REQUESTS)
    # A recurrent state is saved at least 16 tokens before the end of a prompt of two blocks.
    longest = 16 if description_of(model).recurrences else 32
    assert [result.usage.cached_tokens for result in results] == [16, 16, 16, longest]
    assert outcomes(results) == alone


@pytest.mark.parametrize("model", TINY, indirect=True)
@pytest.mark.parametrize("kept", [0, 75, 120], ids=["no reply", "barge-in", "whole reply"])
async def test_in_a_later_turn(engine, kept):
    prompt = random.Random(kept).choices(range(3, 350), k=100)
    reply = await engine.generate(prompt, replace(SEEDED, max_tokens=120))
    # Where a template drops a reply's reasoning, it also rewrites the end of the prompt.
    shared = prompt + reply.token_ids[:kept] if kept else prompt[:-4]
    params = replace(SEEDED, n=2)
    cached = await engine.generate([*shared, 1, 1, 1], params)
    fresh = await engine.generate([*shared, 1, 1, 1], replace(params, cache_salt="fresh"))
    assert cached.usage.cached_tokens >= (len(shared) - 1) // BLOCK_SIZE * BLOCK_SIZE - 48
    assert outcomes(cached.choices) == outcomes(fresh.choices)


@pytest.mark.parametrize("model", TINY, indirect=True)
async def test_prompt_logprobs_are_those_that_the_tokens_were_drawn_with(engine, alone):
    (prompt, _), (token_ids, _, drawn) = REQUESTS[0], alone[0]
    result = await engine.generate(prompt + token_ids, replace(GREEDY, prompt_logprobs=2))
    scored = result.choices[0].prompt_logprobs[len(prompt) :]
    assert [token.logprob for token in scored] == [token.logprob for token in drawn]


async def test_after_preemption(model, alone):
    block = block_bytes(description_of(model))
    async with open_engine(model, kv_cache_bytes=5 * block) as engine:
        for request, wanted in zip(REQUESTS, alone, strict=True):
            # The two prompts fill the pool, and the elder wants another block 8 tokens later.
            room = BLOCK_SIZE * (5 - blocks_for(len(request[0])))
            elder = ([9] * (room - 8), replace(GREEDY, max_tokens=12))
            preemptions = engine.stats().preemptions
            _, result = await together(engine, [elder, request])
            assert engine.stats().preemptions > preemptions
            assert outcomes([result]) == [wanted]


@pytest.mark.parametrize("model", TINY, indirect=True)
@pytest.mark.parametrize(
    "options",
    [*({"step_tokens": size} for size in (1, 3, 16, 17)), {"overlap": False}, {"threads": 2}],
    ids=str,
)
async def test_however_the_steps_are_cut(model, alone, options):
    async with open_engine(model, **options) as engine:
        assert outcomes(await together(engine, REQUESTS)) == alone


@pytest.mark.parametrize("model", ["real"], indirect=True)
async def test_a_real_model_in_chunks_with_the_overlap_off(model, alone):
    async with open_engine(model, step_tokens=13, overlap=False) as engine:
        assert outcomes(await together(engine, REQUESTS)) == alone
