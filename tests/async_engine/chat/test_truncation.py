import random

import pytest

from headrace import AsyncEngine, Chat, InvalidRequest, SamplingParams
from headrace.chat.conversation import conversation_of
from headrace.chat.truncation import truncated
from tests.support.chats import assistant, tool, tool_result, user

SYSTEM = {"role": "system", "content": "rules"}


def contents(messages, most):
    shorter = truncated(conversation_of(messages), lambda chat: len(chat.messages), most)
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
    shorter = truncated(conversation, lambda chat: tries.append(1) or len(chat.messages), 101)
    assert len(shorter.messages) == 100
    assert len(tries) <= 12


@pytest.mark.parametrize("turns", [1000, 8000])
def test_the_text_tokenized_follows_the_room_and_not_the_conversation(turns):
    lengths, tokenized = random.Random(0), []
    texts = ["x" * lengths.randrange(200) for _ in range(turns)]

    def tokens_of(chat):
        tokenized.append(sum(5 + len(message["content"]) // 3 for message in chat.messages))
        return tokenized[-1]

    truncated(conversation_of([user(text) for text in texts]), tokens_of, 20_000)
    assert sum(tokenized) <= 6 * 20_000


@pytest.mark.parametrize("seed", range(20))
def test_misleading_lengths_change_neither_the_result_nor_the_order_of_the_cost(seed):
    draw, tries = random.Random(seed), []
    costs = [draw.choice([1, 1, 1, 2, 500]) for _ in range(256)]
    messages = [user("x" * draw.choice([0, 0, 5000])) for _ in costs]
    room = draw.randrange(sum(costs) * 5 // 4)

    def tokens_of(chat):
        return tries.append(1) or sum(costs[-len(chat.messages) :])

    kept = len(truncated(conversation_of(messages), tokens_of, room).messages)
    assert kept == max([1, *(count for count in range(1, 257) if sum(costs[-count:]) <= room)])
    assert len(tries) <= 6 + 2 * 8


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
