"""Grammars, on a model with random weights that would never keep to one by itself."""

import json
import re

import pytest

from headrace import AsyncEngine, GenerationError, InvalidRequest, SamplingParams
from headrace.sampler.grammar import Grammar
from tests.support import SMOLLM
from tests.support.fake_device import together, until_idle

pytestmark = pytest.mark.anyio

PROMPT = "hello world"
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 5},
        "sizes": {"type": "array", "items": {"enum": [1, 20]}, "minItems": 2, "maxItems": 3},
    },
    "required": ["name", "sizes"],
    "additionalProperties": False,
}
AWKWARD = ['say "a/b"', "back\\slash\n", "é🦦\x7f", "</s>"]


@pytest.fixture(scope="module", params=["cpu", "reference"])
async def engine(request, tiny_llama):
    async with AsyncEngine(tiny_llama, device=request.param) as engine:
        yield engine
        await until_idle(engine)


async def texts(engine, **fields):
    result = await engine.generate(PROMPT, SamplingParams(seed=1, n=6, **fields))
    assert {choice.finish_reason for choice in result.choices} == {"stop"}
    return [choice.text for choice in result.choices]


async def test_schema_is_kept_and_a_taste_for_spaces_gets_one_at_most(engine):
    [space] = engine.tokenizer.encode(" ")[1:]
    outputs = await texts(engine, json_schema=SCHEMA, logit_bias={space: 100})
    assert len(set(outputs)) > 1
    for output in outputs:
        assert re.fullmatch(r'\{ "name" : ".*" , "sizes" : \[ (1|20)( , (1|20)){1,2} \] \}', output)


async def test_regex_choice_and_json_object(engine):
    assert all(
        re.fullmatch(r"[0-9]{2}/\w+\.", t) for t in await texts(engine, regex=r"\d\d/\w{1,9}\.")
    )
    for only in AWKWARD:
        assert set(await texts(engine, choice=[only])) == {only}
    assert set(await texts(engine, choice=["yes", "no"], temperature=50)) == {"yes", "no"}
    [close] = engine.tokenizer.encode("}")[2:]
    outputs = await texts(engine, json_object=True, logit_bias={close: 100})
    assert [json.loads(output) for output in outputs] == [{}] * 6


async def test_grammar_outranks_every_other_setting(engine):
    [letter] = engine.tokenizer.encode("x")[2:]
    against = {"logit_bias": {letter: -100}, "top_k": 1, "min_tokens": 9, "ignore_eos": True}
    assert set(await texts(engine, choice=["x"], **against)) == {"x"}
    assert set(await texts(engine, regex="", **against)) == {""}


async def test_min_tokens_holds_where_the_grammar_could_go_on(engine):
    eager_to_end = {"regex": "x*", "logit_bias": {engine.tokenizer.eos_token_id: 100}}
    assert set(await texts(engine, **eager_to_end)) == {""}
    assert set(await texts(engine, min_tokens=3, **eager_to_end)) == {"xxx"}


@pytest.mark.parametrize(
    "fields",
    [
        {"regex": "(unclosed"},
        {"regex": "\ud800"},
        {"choice": []},
        {"choice": ["\ud800"]},
        {"json_schema": {"type": "no such type"}},
        {"json_schema": {"type": "array", "uniqueItems": True}},
        {"json_schema": {"type": "integer", "minimum": 5, "maximum": 1}},
        {"json_schema": {"$ref": "http://127.0.0.1:1/schema"}},
        {"json_schema": {"const": {1, 2}}},
        {"regex": "a", "choice": ["a"]},
    ],
    ids=ascii,
)
async def test_grammar_that_cannot_be_enforced_is_refused_by_name(engine, fields):
    with pytest.raises(InvalidRequest) as refusal:
        await engine.generate(PROMPT, SamplingParams(**fields))
    assert refusal.value.param == list(fields)[-1]


async def test_grammar_that_breaks_part_way_fails_its_own_request(engine, monkeypatch):
    advance = Grammar.advance
    monkeypatch.setattr(Grammar, "advance", lambda grammar, token: advance(grammar, token + 1))
    async with engine.stream(PROMPT, SamplingParams(max_tokens=9, ignore_eos=True)) as other:
        with pytest.raises(GenerationError, match="the grammar failed"):
            await engine.generate(PROMPT, SamplingParams(regex="x{9}"))
        assert sum([len(delta.token_ids) async for delta in other]) == 9


async def test_same_tokens_in_a_crowd_after_preemption_and_without_overlap(tiny_llama):
    requests = [
        ([5 + seed] * 14, SamplingParams(seed=seed, max_tokens=40, ignore_eos=True, **fields))
        for seed, fields in enumerate([{"regex": "[a-z ]{99}"}, {}, {"json_schema": SCHEMA}] * 2)
    ]
    async with AsyncEngine(tiny_llama, device="cpu", overlap=False) as engine:
        alone = [(await engine.generate(*request)).token_ids for request in requests]
    async with AsyncEngine(tiny_llama, device="cpu", kv_cache_bytes=8 * 4096) as engine:
        assert [result.token_ids for result in await together(engine, requests)] == alone
        assert engine.stats().preemptions


async def test_real_model_fills_a_schema():
    city = {"properties": {"city": {"type": "string"}}, "additionalProperties": False}
    params = SamplingParams(
        temperature=0, json_schema={"type": "object", "required": ["city"], **city}
    )
    async with AsyncEngine(SMOLLM) as engine:
        result = await engine.generate([{"role": "user", "content": "Capital of France?"}], params)
    assert json.loads(result.text) == {"city": "Paris"}
