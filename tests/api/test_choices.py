"""Logprobs that a real model rarely produces."""

import math
from types import SimpleNamespace

from headrace import Delta, Logprob
from headrace.api.completions.text_renderer import TextRenderer
from headrace.api.completions.text_request import parse_text_request


def record(token_id, token_bytes, logprob, top=()):
    return Logprob(token_id, logprob, 1, token_bytes.decode(errors="replace"), token_bytes, top)


def rendered(*records):
    request = parse_text_request({"prompt": [1], "logprobs": 5}, max_choices=1)
    delta = Delta(0, "", [each.token_id for each in records], list(records))
    renderer = TextRenderer(request, None, [SimpleNamespace(prompt_token_ids=[1])])
    renderer.read_prompt(0, None)
    return renderer.render(0, delta)[0].logprobs


def test_pieces_of_characters_are_told_apart_by_their_bytes():
    top = (record(109, b"\xb1", -1.0), record(119, b"\xbb", -2.0))

    logprobs = rendered(record(109, b"\xb1", -1.0, top))

    assert logprobs.tokens == [r"bytes:\xb1"]
    assert logprobs.top_logprobs == [{r"bytes:\xb1": -1.0, r"bytes:\xbb": -2.0}]


def test_tokens_with_the_same_text_do_not_overwrite_each_other():
    top = (record(1, b"A", -1.0), record(2, b"B", -2.0), record(3, b"B", -3.0))

    logprobs = rendered(record(4, b"A", -4.0, top))

    assert logprobs.top_logprobs == [{"token_id:1": -1.0, "B": -2.0, "token_id:3": -3.0, "A": -4.0}]


def test_minus_infinity_is_a_number():
    logprobs = rendered(record(1, b"a", -math.inf, (record(2, b"b", -math.inf),)))

    assert logprobs.token_logprobs == [-9999]
    assert logprobs.top_logprobs == [{"a": -9999, "b": -9999}]


def test_offsets_count_a_character_split_over_tokens_once():
    spellings = [b"ok", b" \xf0\x9f", b"\xa6", b"\xa6", b"!"]

    logprobs = rendered(*(record(1, spelling, -1.0) for spelling in spellings))

    assert logprobs.text_offset[-1] == "ok 🦦!".index("!")
