import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace.chat.tokenizer import Tokenizer
from headrace.text.stream import TextStream


def run(tokenizer, token_ids, *, prompt=(), stop=(), skip=True, min_tokens=0):
    """Each token's text and then the flush, and the stop string that matched."""
    stream = TextStream(tokenizer, prompt, stop=stop, skip_special_tokens=skip)
    deltas = [stream.push(token_id, i >= min_tokens) for i, token_id in enumerate(token_ids)]
    return [*deltas, stream.flush()], stream.stopped_at


def joined(*args, **options):
    deltas, stopped_at = run(*args, **options)
    return "".join(deltas), stopped_at


def awkward_ids(tokenizer):
    """Special tokens, spaces, parts of characters, and an id with no token, in any order."""
    token_ids = tokenizer.encode("hello a  🦦鱻é\n</s><|im_end|>")
    return st.lists(st.sampled_from([*token_ids, tokenizer.size + 5]), max_size=12)


def test_characters_split_across_tokens_arrive_whole(gpt2):
    deltas, _ = run(gpt2, [482, 12520, 99, 99, 16268, 109, 119, 0])
    assert deltas == ["ok", " ", "", "🦦", " ", "", "鱻", "!", ""]


def test_spaces_are_not_cleaned_up(gpt2):
    token_ids = [523, 837, 340, 705, 82, 3734, 764]
    assert joined(gpt2, token_ids)[0] == gpt2.decode(token_ids) == " so , it 's fine ."


def test_special_tokens_are_shown_or_hidden_without_added_spaces(gpt2):
    assert joined(gpt2, [64, 50256, 65], skip=True)[0] == "ab"
    assert joined(gpt2, [64, 50256, 65], skip=False)[0] == "a<|endoftext|>b"


def test_an_unfinished_character_is_flushed_as_a_replacement(gpt2):
    assert run(gpt2, [482, 12520]) == (["ok", " ", "\ufffd"], None)
    assert run(gpt2, [482, 12520], stop=[" \ufffd"]) == (["ok", "", ""], " \ufffd")


@given(data=st.data(), skip=st.booleans(), stop=st.sampled_from([[], ["  never", "<|im_end|>?"]]))
def test_joined_deltas_equal_decoding_the_whole(with_oracle, data, skip, stop):
    tokenizer, _ = with_oracle
    token_ids = data.draw(awkward_ids(tokenizer))
    whole = tokenizer.decode(token_ids, skip)
    assert joined(tokenizer, token_ids, skip=skip, stop=stop) == (whole, None)


@given(data=st.data())
def test_text_is_cut_where_the_whole_first_holds_the_stop(with_oracle, data):
    tokenizer, _ = with_oracle
    token_ids = [*data.draw(awkward_ids(tokenizer)), *tokenizer.encode("end")]
    whole = tokenizer.decode(token_ids, skip_special_tokens=False)
    start = data.draw(st.integers(0, len(whole) - 1))
    stop = whole[start : start + data.draw(st.integers(1, 8))]
    assert joined(tokenizer, token_ids, stop=[stop], skip=False) == (whole.split(stop)[0], stop)


@pytest.mark.parametrize(
    ("text", "stops", "expected"),
    [
        ("one\n\nQ: two", ["\nQ:"], ("one\n", "\nQ:")),
        ('He said "no".', ["."], ('He said "no"', ".")),
        ("a starting b", ["starting", "tart"], ("a s", "tart")),
        ("a starting b", ["ing", "starting"], ("a ", "starting")),
        ("one\nQ", ["\nQ:"], ("one\nQ", None)),
    ],
)
def test_stops_do_not_depend_on_where_tokens_cut_the_text(gpt2, text, stops, expected):
    cuts = [[text[:cut], text[cut:]] for cut in range(len(text))]
    for parts in [*cuts, list(text)]:
        token_ids = [token_id for part in parts for token_id in gpt2.encode(part)]
        assert joined(gpt2, token_ids, stop=stops) == expected


def test_text_is_held_only_while_it_could_start_a_stop(gpt2):
    deltas, _ = run(gpt2, gpt2.encode("a\nQ b"), stop=["\nQ:"])
    assert deltas == ["a", "", "", "\nQ b", ""]


@pytest.mark.parametrize(
    ("stop", "hidden", "shown"),
    [
        ("<|endoftext|>", "a", "a"),
        ("text|>b", "a", "a<|endof"),
        ("a<|end", "", ""),
        ("b", "a", "a<|endoftext|>"),
    ],
)
def test_stops_see_hidden_special_tokens(gpt2, stop, hidden, shown):
    assert joined(gpt2, [64, 50256, 65], stop=[stop], skip=True) == (hidden, stop)
    assert joined(gpt2, [64, 50256, 65], stop=[stop], skip=False) == (shown, stop)


def test_a_hidden_token_still_breaks_up_a_stop(gpt2):
    assert joined(gpt2, [64, 50256, 65], stop=["ab"]) == ("ab", None)


def test_a_stop_counts_only_if_it_ends_after_min_tokens(gpt2):
    a, b = 64, 65
    assert joined(gpt2, [a, b, a, b], stop=["ab"], min_tokens=1) == ("", "ab")
    assert joined(gpt2, [a, b, a, b], stop=["ab"], min_tokens=2) == ("ab", "ab")
    assert joined(gpt2, [a, b, a, b], stop=["ab"], min_tokens=4) == ("abab", None)


@pytest.mark.parametrize(
    ("prompt", "expected"), [("hello", " world"), ("hello</s>", "world"), ("", "world")]
)
def test_sentencepiece_space_is_kept_only_after_ordinary_text(pieces, prompt, expected):
    world = pieces.encode("world")[1:]
    assert joined(pieces, world, prompt=pieces.encode(prompt))[0] == expected


def test_stops_see_the_same_sentencepiece_spaces_whatever_is_hidden(pieces):
    bos, world = pieces.encode("world")
    for skip in (True, False):
        assert joined(pieces, [world], stop=[" w"], skip=skip)[1] is None
        assert joined(pieces, [bos, world], stop=[" w"], skip=skip)[1] == " w"


def test_each_token_becomes_text_once_and_the_prompt_never(gpt2, monkeypatch):
    seen, token_bytes = [], Tokenizer.token_bytes
    monkeypatch.setattr(
        Tokenizer, "token_bytes", lambda self, i: seen.append(i) or token_bytes(self, i)
    )
    token_ids = [482, 12520, 99, 50256] * 50
    run(gpt2, token_ids, prompt=[64] * 100, stop=["never"])
    gpt2.label(7)
    gpt2.decode([8, 9])
    assert seen == [*token_ids, 7, 8, 9]
