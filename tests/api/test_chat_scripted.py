"""Chat completions whose tokens are scripted, on a model that reasons and calls tools."""

import shutil

import openai
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from headrace import AsyncEngine, Chat
from headrace.chat.tokenizer import Tokenizer
from tests.support.chats import generated, tool, user
from tests.support.fake_device import FAIL, FakeDevice
from tests.support.families import save_family
from tests.support.server import serving, sse_chunks, strict_json

pytestmark = pytest.mark.anyio

MESSAGES = [user("hello")]
TOOLS = [tool("forecast"), tool("clock")]
CALLS = [("forecast", '{"days": 7}'), ("clock", "{}")]
BUSY_REPLY = (
    "<think>a < b</think>On it.\n"
    '<tool_call>\n{"name": "forecast", "arguments": {"days": 7}}\n</tool_call>\n'
    '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call></s>'
)


class Scripted:
    def __init__(self, sdk, tokenizer, scripts):
        self.sdk, self.tokenizer, self._scripts = sdk, tokenizer, scripts

    def will_say(self, text, then=()):
        token_ids = generated(self.tokenizer, text)
        self._scripts[tuple(self.tokenizer.encode_chat(Chat(MESSAGES, tools=TOOLS)))] = [
            *token_ids,
            *then,
        ]
        return token_ids

    async def whole(self, **fields):
        return ChatCompletion.model_validate(strict_json(await self._post(fields)), strict=True)

    async def pieces(self, **fields):
        chunks = sse_chunks(await self._post(fields | {"stream": True}))
        return [ChatCompletionChunk.model_validate(each, strict=True).choices[0] for each in chunks]

    async def _post(self, fields):
        async with self.sdk.chat.completions.with_streaming_response.create(
            model=None, messages=MESSAGES, tools=TOOLS, extra_body=fields
        ) as reply:
            return await reply.read()


@pytest.fixture(scope="module")
async def model(tiny_llama, tmp_path_factory):
    folder = shutil.copytree(tiny_llama, tmp_path_factory.mktemp("scripted") / "model")
    with pytest.MonkeyPatch.context() as monkeypatch:
        device = FakeDevice().install(monkeypatch)
        async with (
            AsyncEngine(save_family(folder, "qwen3")) as engine,
            serving(engine) as url,
            openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0) as sdk,
        ):
            yield Scripted(sdk, engine.tokenizer, device.model.scripts)


def summary(choice):
    message = choice.message
    calls = [(call.function.name, call.function.arguments) for call in message.tool_calls]
    return message.reasoning_content, message.content.strip(), calls, choice.finish_reason


async def test_reasoning_text_and_calls_come_apart_streamed_or_not(model):
    model.will_say(BUSY_REPLY)

    whole = await model.whole(n=2)
    async with model.sdk.chat.completions.stream(
        model=None, messages=MESSAGES, tools=TOOLS, n=2
    ) as stream:
        rebuilt = await stream.get_final_completion()

    choices = [*whole.choices, *rebuilt.choices]
    assert list(map(summary, choices)) == [("a < b", "On it.", CALLS, "tool_calls")] * 4
    assert len({call.id for choice in choices for call in choice.message.tool_calls}) == 8
    thought = generated(model.tokenizer, "<think>a < b</think>")
    assert whole.usage.completion_tokens_details.reasoning_tokens == 2 * len(thought)


async def test_each_chunk_says_one_thing_and_names_are_sent_once(model):
    model.will_say(BUSY_REPLY)

    _, *pieces, last = await model.pieces()

    assert all(len(piece.delta.to_dict()) == 1 and not piece.finish_reason for piece in pieces)
    calls = [call for piece in pieces for call in piece.delta.tool_calls or ()]
    assert len(calls) == sum(bool(piece.delta.tool_calls) for piece in pieces)
    opened = [(call.index, call.type, call.function.name) for call in calls if call.id]
    assert opened == [(0, "function", "forecast"), (1, "function", "clock")]
    assert not any(call.function.name for call in calls if not call.id)
    assert (last.delta.to_dict(), last.finish_reason) == ({}, "tool_calls")


async def test_a_call_that_is_cut_short_ends_by_length(model):
    begun = model.will_say('<tool_call>\n{"name": "forecast", "arguments": {"days": 7')

    [choice] = (await model.whole(max_tokens=len(begun))).choices

    assert choice.finish_reason == "length"
    assert choice.message.tool_calls[0].function.arguments == '{"days": 7'


@pytest.mark.parametrize(
    ("fields", "is_closed"),
    [
        ({}, False),
        ({"chat_template_kwargs": {"enable_thinking": False}}, True),
        ({"reasoning_effort": "none"}, True),
        ({"reasoning_effort": "none", "chat_template_kwargs": {"enable_thinking": True}}, False),
    ],
)
async def test_the_template_can_be_told_not_to_think(model, fields, is_closed):
    reply = await model.whole(max_tokens=1, return_token_ids=True, **fields)
    prompt = model.tokenizer.decode(reply.prompt_token_ids)
    assert prompt.endswith("</think>\n\n") == is_closed


async def test_every_token_has_its_record_even_where_it_makes_no_text(model):
    token_ids = model.will_say("ok 🦦!</s>")

    records = (await model.whole(logprobs=True)).choices[0].logprobs.content
    pieces = await model.pieces(logprobs=True)

    assert len(records) == len(token_ids)
    assert b"".join(bytes(record.bytes) for record in records) == "ok 🦦!</s>".encode()
    assert all(record.top_logprobs == [] for record in records)
    assert [record for piece in pieces[1:] for record in piece.logprobs.content] == records
    assert "" not in [piece.delta.content for piece in pieces[1:]]


async def test_logprobs_as_ids_make_no_text(model, monkeypatch):
    token_ids = model.will_say("hello world</s>")
    spelled, token_bytes = [], Tokenizer.token_bytes
    monkeypatch.setattr(
        Tokenizer, "token_bytes", lambda self, i: spelled.append(i) or token_bytes(self, i)
    )

    async def spellings(**fields):
        spelled.clear()
        [choice] = (await model.whole(**fields)).choices
        return len(spelled), choice

    scored = {"logprobs": True, "top_logprobs": 5}
    for_the_answer = len(token_ids) - 1  # The stop token is not shown.
    with_labels, _ = await spellings(**scored)
    with_ids, choice = await spellings(**scored, return_tokens_as_token_ids=True)
    with_no_text, bare = await spellings(**scored, detokenize=False)

    assert with_labels == for_the_answer + 6 * len(token_ids)
    assert (with_ids, with_no_text) == (for_the_answer, 0)
    assert (choice.message.content, bare.token_ids) == ("hello world", token_ids)
    records = choice.logprobs.content
    assert [record.token for record in records] == [f"token_id:{i}" for i in token_ids]
    assert [other.token.partition(":")[0] for other in records[0].top_logprobs] == ["token_id"] * 5


async def test_a_failure_part_way_reaches_the_sdk_after_the_text_before_it(model):
    model.will_say("hello", then=[FAIL])

    stream = await model.sdk.chat.completions.create(
        model=None, messages=MESSAGES, tools=TOOLS, stream=True
    )

    assert [(await anext(stream)).choices[0].delta.content for _ in range(2)] == ["", "hello"]
    with pytest.raises(openai.APIError, match="not finite"):
        await anext(stream)
    with pytest.raises(openai.InternalServerError, match="not finite"):
        await model.whole()
