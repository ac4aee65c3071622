import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace import AsyncEngine, Chat, SamplingParams
from tests.support.chats import assistant, generated, tool, tool_result, user, written_calls

HI = [user("hi")]


def spelled(tokenizer, text):
    """One character at a time, as no tokenizer would cut it."""
    return [token_id for character in text for token_id in tokenizer.encode_fragment(character)]


def chain(tokenizer, reply_ids, *later, first=HI, **fields):
    """How many of the reply's ids are kept, and whether the prompt says what it would unchained."""
    prompt = tokenizer.encode_chat(Chat(first, **fields))
    messages, earlier = [*first, *later], prompt + reply_ids
    chained = tokenizer.encode_chat(Chat(messages, earlier_token_ids=earlier, **fields))
    fresh = tokenizer.encode_chat(Chat(messages, **fields))
    kept = next(n for n in range(len(earlier), -1, -1) if chained[:n] == earlier[:n])
    same = all(
        tokenizer.decode(chained, skip) == tokenizer.decode(fresh, skip) for skip in (True, False)
    )
    return kept - len(prompt), same


def test_a_reply_in_unusual_tokens_is_kept_with_its_end(smollm):
    reply = [*spelled(smollm, "hello world"), smollm.eos_token_id]
    assert chain(smollm, reply, assistant("hello world"), user("more")) == (12, True)


def test_a_reply_cut_inside_a_token_is_kept_up_to_that_token(smollm):
    reply = [*spelled(smollm, "wor"), *smollm.encode("king")]
    assert chain(smollm, reply, assistant("work"), user("more")) == (3, True)


def test_a_reply_that_ended_inside_a_character_is_kept_up_to_that_character(smollm):
    id_of = {smollm.token_bytes(token_id): token_id for token_id in range(300)}
    reply = [id_of[b"a"], id_of[b"\xef"], id_of[b"\xbf"]]  # These bytes also begin U+FFFD.
    assert chain(smollm, reply, assistant(smollm.decode(reply)), user("more")) == (1, True)


@given(text=st.text("hello é🦦鱻</s>", max_size=8), heard=st.integers(0, 8))
def test_all_that_was_heard_is_kept_and_the_prompt_says_the_same(smollm, text, heard):
    kept, same = chain(smollm, spelled(smollm, text), assistant(text[:heard]), user("more"))
    assert (kept, same) == (len(spelled(smollm, text[:heard])), True)


@pytest.mark.parametrize("writes_space", [False, True])
def test_the_space_that_sentencepiece_puts_before_a_reply(pieces, tokenizer_of, writes_space):
    tokenizer = tokenizer_of("mistral list") if writes_space else pieces
    reply = [*tokenizer.encode_fragment(" hel"), *spelled(tokenizer, "lo a"), 2]
    assert chain(tokenizer, reply, assistant("hello a"), user("more")) == (6, writes_space)
    assert chain(tokenizer, reply, assistant("helloa"), user("more"))[0] == 3


def test_the_rest_of_a_cut_word_gets_no_space(tokenizer_of):
    tokenizer = tokenizer_of("mistral list")
    assert chain(tokenizer, spelled(tokenizer, " hex"), assistant("hello"), user("a")) == (3, True)


def test_where_the_template_rewrites_history_the_template_wins(tokenizer_of):
    tokenizer = tokenizer_of("qwen3")
    text = "<think>\nhm\n</think>\n\n" + written_calls("qwen3", ("f", '{"a": 1}')) + "</s>"
    reply = generated(tokenizer, text)
    turn = [assistant("", ("1", "f", '{"a": 1}'), reasoning_content="hm"), tool_result("1", "ok")]
    assert chain(tokenizer, reply, *turn, tools=[tool("f")]) == (len(reply), True)
    assert chain(tokenizer, reply, *turn, user("more"), tools=[tool("f")]) == (0, True)


def test_a_special_token_and_its_quoted_text_never_stand_for_each_other(tokenizer_of):
    tokenizer = tokenizer_of("plain")
    quoting, as_text = [assistant("a</s>b"), user("more")], spelled(tokenizer, "a</s>b")
    assert chain(tokenizer, as_text, *quoting, first=[user("</s>")]) == (6, True)
    assert chain(tokenizer, generated(tokenizer, "a</s>b"), *quoting) == (1, True)
    assert chain(tokenizer, as_text, assistant("a"), user("more")) == (1, True)


@pytest.mark.anyio
async def test_the_next_turn_reuses_the_blocks_of_a_reply_in_unusual_tokens(folder_of):
    async with AsyncEngine(folder_of("plain"), threads=1) as engine:
        letters = dict.fromkeys(spelled(engine.tokenizer, "helo"), 100)
        params = SamplingParams(choice=["hello" * 10], logit_bias=letters)
        first = await engine.generate(HI, params)
        messages = [*HI, assistant(first.text), user("more")]
        earlier = first.prompt_token_ids + first.token_ids
        plain = await engine.generate(messages, params)
        chained = await engine.generate(Chat(messages, earlier_token_ids=earlier), params)
    assert plain.usage.cached_tokens <= len(first.prompt_token_ids)
    assert chained.usage.cached_tokens == (len(earlier) - 1) // 16 * 16 > 50
