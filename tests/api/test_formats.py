"""Structured output on both completion routes, however a client spells it."""

import json
import re

import openai
import pytest

from headrace import AsyncEngine
from tests.support.server import serving

pytestmark = pytest.mark.anyio

SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
}
OF_SCHEMA = r'\{ ?"ok" ?: ?(true|false) ?\}'
NOT_A_SCHEMA = {"type": "no such type"}


def response_format(schema):
    return {
        "response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}
    }


@pytest.fixture(scope="module")
async def sdk(tiny_llama):
    async with (
        AsyncEngine(tiny_llama, device="cpu") as engine,
        serving(engine) as url,
        openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="unused") as sdk,
    ):
        yield sdk


@pytest.fixture(params=["text", "chat"])
def complete(request, sdk):
    async def complete(fields):
        common = {"model": None, "max_tokens": 24, "seed": 1, "extra_body": fields}
        if request.param == "text":
            return (await sdk.completions.create(prompt="hello", **common)).choices[0].text
        messages = [{"role": "user", "content": "hello"}]
        reply = await sdk.chat.completions.create(messages=messages, **common)
        return reply.choices[0].message.content

    return complete


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        (response_format(SCHEMA), OF_SCHEMA),
        ({"structured_outputs": {"json": SCHEMA, "regex": None}}, OF_SCHEMA),
        ({"guided_json": SCHEMA}, OF_SCHEMA),
        ({"guided_json": json.dumps(SCHEMA), "response_format": {"type": "text"}}, OF_SCHEMA),
        ({"json_schema": SCHEMA}, OF_SCHEMA),
        ({"response_format": {"type": "json_object"}}, r'\{ ?(".*|\})'),
        ({"structured_outputs": {"json_object": True}}, r'\{ ?(".*|\})'),
        ({"structured_outputs": {"regex": "[a-c]{3}!"}}, "[a-c]{3}!"),
        ({"guided_regex": "[a-c]{3}!"}, "[a-c]{3}!"),
        ({"structured_outputs": {"choice": ["yes", "no"]}}, "yes|no"),
        ({"guided_choice": ["yes", "no"]}, "yes|no"),
    ],
)
async def test_a_random_model_is_held_to_the_format(complete, fields, pattern):
    assert re.fullmatch(pattern, await complete(fields), re.DOTALL)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        (response_format(NOT_A_SCHEMA), "response_format"),
        (response_format("{}"), "response_format"),
        ({"response_format": "json"}, "response_format"),
        ({"guided_json": NOT_A_SCHEMA}, "guided_json"),
        ({"guided_json": "{"}, "guided_json"),
        ({"guided_regex": "("}, "guided_regex"),
        ({"guided_choice": []}, "guided_choice"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "guided_choice"),
        ({"guided_grammar": 'root ::= "a"'}, "guided_grammar"),
        ({"structured_outputs": []}, "structured_outputs"),
        ({"structured_outputs": {"json": NOT_A_SCHEMA}}, "structured_outputs.json"),
        ({"structured_outputs": {"regex": 5}}, "structured_outputs.regex"),
        ({"structured_outputs": {"grammar": 'root ::= "a"'}}, "structured_outputs.grammar"),
    ],
)
async def test_a_refusal_names_the_field_as_the_client_spelled_it(complete, fields, param):
    with pytest.raises(openai.BadRequestError) as refusal:
        await complete(fields)
    assert refusal.value.param == param
    assert refusal.value.body["message"].startswith(f"{param} ")
