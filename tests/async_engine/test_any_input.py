"""Whatever a caller passes: an answer or a refusal that names the field, on the native kernels."""

import dataclasses
import enum
import functools
import math

import numpy as np
import pytest
from huggingface_hub import constants
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from headrace import AsyncEngine, Chat, InvalidRequest, LoadError, SamplingParams
from headrace.options import EngineOptions
from tests.support.fake_device import until_idle

pytestmark = pytest.mark.anyio

CONTEXT = 512
MESSAGES = [{"role": "user", "content": "hi"}]
GREEDY = SamplingParams(temperature=0, max_tokens=3)


class Small(enum.IntEnum):
    ONE = 1


class Text(str):
    pass


def nested(depth, wrap):
    return functools.reduce(lambda inner, _: wrap(inner), range(depth), {})


LAST_ROW = 399
LOOP = []
LOOP.append(LOOP)
SCALARS = [
    *(
        None,
        True,
        False,
        0,
        1,
        -1,
        2,
        20,
        21,
        LAST_ROW,
        2**31 - 1,
        2**31,
        2**63,
        2**64,
        -(2**63) - 1,
    ),
    *(10**5000, 0.5, -0.0, 5e-324, 1e-40, 1e6, 1e39, 1e308, math.nan, math.inf, -math.inf, 1j),
    *("", "a", "1", "\0", "\ud800", "a\nb", "é" * 2000, Text("a"), b"a", Small.ONE, object(), int),
    *(np.int64(1), np.float32(0.5), np.float64(0.5), np.float64("nan"), np.True_, np.str_("a")),
]
ODD = [
    *SCALARS,
    *([each] for each in SCALARS),
    *({each: 1} for each in SCALARS),
    *({5: each} for each in SCALARS),
    *({"const": each} for each in SCALARS),
    *([], {}, {5}, range(3), np.array([5, 6]), LOOP, [5] * 5000, iter([5])),
    *(nested(depth, lambda inner: [inner]) for depth in (200, 5000)),
    *(nested(depth, lambda inner: {"items": inner}) for depth in (60, 200, 5000)),
]


def names(kind):
    return [field.name for field in dataclasses.fields(kind)]


@pytest.fixture(scope="module")
async def engine(tiny_llama):
    async with AsyncEngine(tiny_llama, device="cpu", context_length=CONTEXT, threads=1) as engine:
        before = await engine.generate([5], GREEDY)
        yield engine
        assert (await engine.generate([5], GREEDY)).token_ids == before.token_ids
        await until_idle(engine)


async def refusal_of(engine, prompt, window=None, **fields):
    """The field that was refused, or None after a sound answer."""
    try:
        params = SamplingParams(**{"max_tokens": 2, "seed": 0} | fields)
        async with engine.stream(prompt, params, window=window) as stream:
            stream.credit(CONTEXT)
            deltas = [delta async for delta in stream]
    except InvalidRequest as error:
        refusal = error
    else:
        assert sorted(d.index for d in deltas if d.finish_reason) == list(range(params.n))
        assert all(0 <= token < engine.tokenizer.size for d in deltas for token in d.token_ids)
        assert not any(math.isnan(each.logprob) for d in deltas for each in d.logprobs or ())
        assert stream.usage.completion_tokens <= params.n * (params.max_tokens or CONTEXT)
        return None
    assert refusal.param in str(refusal)
    assert len(str(refusal).encode()) < 1000
    return refusal.param


@pytest.mark.parametrize("name", [*names(SamplingParams), "window"])
async def test_any_value_of_a_parameter(engine, name):
    assert {await refusal_of(engine, [5], **{name: value}) for value in ODD} == {None, name}


async def test_any_prompt(engine):
    assert {await refusal_of(engine, value) for value in ODD} == {None, "prompt"}


@pytest.mark.parametrize("name", names(Chat))
async def test_any_value_in_a_chat(engine, name):
    chats = [Chat(**{"messages": MESSAGES, name: value}) for value in ODD]
    assert {await refusal_of(engine, chat) for chat in chats} - {None} == {name}


@pytest.mark.parametrize("key", ["role", "content", "name", "tool_calls", "reasoning_content"])
async def test_any_value_in_a_message(engine, key):
    chats = [[*MESSAGES, {"role": "assistant", "content": "ok", key: value}] for value in ODD]
    assert {await refusal_of(engine, chat) for chat in chats} == {None, "messages"}


@pytest.mark.parametrize("key", ["name", "description", "parameters", "strict"])
async def test_any_value_in_a_tool(engine, key):
    tools = [{"function": {"name": "f", "strict": True, key: value}} for value in ODD]
    chats = [Chat(MESSAGES, tools=[tool], tool_choice="required") for tool in tools]
    # A long description makes the prompt too long.
    assert {await refusal_of(engine, chat) for chat in chats} - {"messages"} == {None, "tools"}


tokens = st.integers(0, 300)


@settings(max_examples=100, suppress_health_check=list(HealthCheck))
@given(
    prompt=st.text(min_size=1, max_size=20) | st.lists(tokens, min_size=1, max_size=40),
    fields=st.fixed_dictionaries(
        {"max_tokens": st.integers(2, 5)},
        optional={
            "temperature": st.floats(0, 1e6),
            "top_k": st.integers(-1, 2**31 - 1),
            "top_p": st.floats(0, 1),
            "min_p": st.floats(0, 1),
            "repetition_penalty": st.floats(1e-3, 1e3),
            "presence_penalty": st.floats(-2, 2),
            "frequency_penalty": st.floats(-2, 2),
            "logit_bias": st.dictionaries(tokens, st.floats(-100, 100)),
            "seed": st.integers(),
            "n": st.integers(1, 3),
            "min_tokens": st.integers(0, 2),
            "stop": st.lists(st.text(min_size=1)),
            "stop_token_ids": st.lists(tokens),
            "logprobs": st.integers(0, 20),
            "prompt_logprobs": st.integers(0, 20),
            "processed_logprobs": st.booleans(),
            "cache_salt": st.text(),
            "choice": st.lists(st.text(min_size=1), min_size=1, max_size=3),
        },
    ),
)
async def test_any_mix_of_valid_values_is_answered(engine, prompt, fields):
    assert await refusal_of(engine, prompt, **fields) is None


async def test_a_change_after_the_check_is_refused_or_has_no_effect(engine):
    prompt, bias = [5, 6], {7: 100.0}
    params = SamplingParams(logit_bias=bias, max_tokens=3)
    bias[7] = "text"
    async with engine.stream(prompt, params) as stream:
        prompt[0] = stream.prompt_token_ids[1] = 10**9
        params.logit_bias[10**9] = "text"
        assert [token async for delta in stream for token in delta.token_ids] == [7] * 3
    with pytest.raises(InvalidRequest, match="logit_bias"):
        await engine.generate([5], params)


@pytest.mark.parametrize("name", names(EngineOptions))
async def test_any_value_of_an_option(tiny_llama, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)  # A trace is written where its value says.
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)  # Any text could name a tokenizer.
    options = {"device": "cpu", "load_format": "dummy", "threads": 1, "kv_cache_bytes": 1 << 20}
    refusals = []
    # Hundreds of threads that spin are valid, and only slow.
    for value in (each for each in ODD if not (name == "threads" and each is LAST_ROW)):
        try:
            async with AsyncEngine(tiny_llama, **options | {name: value}) as engine:
                # A context of one token leaves room only to read it.
                result = await engine.generate([5], SamplingParams(max_tokens=0))
                assert result.finish_reason == "length"
        except LoadError as error:
            refusals.append(str(error))
    assert refusals
    assert [each for each in refusals if name not in each or "\n" in each] == []
