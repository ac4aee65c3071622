"""What a conversation of thousands of items costs, in ids and characters copied."""

import pytest

from headrace import InvalidRequest
from headrace.api.responses.history import History, Turn
from headrace.api.responses.items import Item, read_input, to_messages
from headrace.api.responses.token_edit import TokenEdit


def test_the_ids_of_a_long_truncated_chain_take_a_bounded_number_of_edits(monkeypatch):
    turns, wanted = [], []
    for number in range(600):
        history = History(turns[-1] if turns else None, [], None, str)
        # The system prompt stays, and the window moves on by one turn.
        wanted.append([1, 2, 3, *range(10 + 5 * number, 210 + 5 * number)])
        turns.append(Turn(history, [], wanted[-1][:-2], wanted[-1][-2:]))
    applied, apply = [], TokenEdit.apply
    monkeypatch.setattr(TokenEdit, "apply", lambda *a: applied.append(a) or apply(*a))
    for number in (0, 255, 256, 257, 511, 599):
        applied.clear()
        assert turns[number].token_ids().tolist() == wanted[number]
        assert len(applied) <= 256


def test_a_long_run_of_reasoning_is_joined_once():
    copied = []

    class Text(str):
        def __radd__(self, earlier):
            copied.append(len(earlier))
            return earlier + str(self)

    [message] = to_messages([Item("reasoning", Text("hm"))] * 1000)
    assert message["reasoning_content"] == "hm" * 1000
    assert sum(copied) <= 2000


def test_references_cannot_make_a_short_input_huge():
    long = Item("assistant", "x" * 100_000)
    assert len(read_input([{"id": "msg_1"}] * 10, lambda _: long)) == 10
    with pytest.raises(InvalidRequest, match="refers to, is 100000000 characters long"):
        read_input([{"id": "msg_1"}] * 1000, lambda _: long)
