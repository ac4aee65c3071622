import pytest

from headrace import AsyncEngine, Chat, InvalidRequest, SamplingParams
from headrace.chat.conversation import conversation_of
from headrace.chat.truncation import truncated
from tests.support.chats import assistant, tool, tool_result, user

SYSTEM = {"role": "system", "content": "rules"}


def contents(messages, most):
    shorter = truncated(conversation_of(messages), lambda chat: len(chat.messages) <= most)
    return " ".join(message["content"] for message in shorter.messages)


def test_whole_turns_go_and_a_call_stays_with_its_result():
    messages = [SYSTEM, user("a"), assistant("b"), SYSTEM, user("c")]
    messages += [assistant("d", ("1", "f", "{}")), user("e"), tool_result("1", "f"), user("g")]
    assert contents(messages, 9) == "rules a b rules c d e f g"
    assert contents(messages, 8) == "rules rules c d e f g"
    assert contents(messages, 6) == contents(messages, 1) == "rules rules g"


def test_a_thousand_turns_take_a_dozen_tries():
    tries = []
    conversation = conversation_of([user("a"), assistant("b")] * 1000)
    shorter = truncated(conversation, lambda chat: tries.append(1) or len(chat.messages) <= 101)
    assert len(shorter.messages) == 100
    assert len(tries) <= 12


@pytest.mark.anyio
async def test_room_is_left_for_the_output(folder_of):
    messages = [SYSTEM, user("x" * 100_000), *[assistant("hello"), user("hello")] * 50]
    async with AsyncEngine(folder_of("qwen2"), context_length=200, threads=1) as engine:
        turn = len(engine.tokenizer.encode_chat(messages[-3:])) - len(
            engine.tokenizer.encode_chat(messages[-1:])
        )
        for max_tokens, room in [(120, 80), (None, 150)]:
            params = SamplingParams(max_tokens=max_tokens)
            async with engine.stream(Chat(messages, truncate=True), params) as stream:
                assert room - turn < len(stream.prompt_token_ids) <= room
                assert engine.tokenizer.decode(stream.prompt_token_ids).startswith("system\nrules")
        huge_tool = Chat([user("hi")], tools=[tool("f", description="x" * 100_000)])
        for hopeless in (Chat(messages[:2], truncate=True), Chat(messages), huge_tool):
            with pytest.raises(InvalidRequest, match="characters long"):
                await engine.generate(hopeless)
