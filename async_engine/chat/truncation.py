"""Drops a conversation's oldest turns."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace

from headrace.chat.conversation import Conversation, Message


def truncated(conversation: Conversation, fits: Callable[[Conversation], bool]) -> Conversation:
    """As many of the latest turns as fit, and the last one even if it does not."""
    messages = conversation.messages

    def from_turn(start: int) -> Conversation:
        system = [message for message in messages[:start] if message["role"] == "system"]
        return replace(conversation, messages=system + messages[start:])

    starts = _turn_starts(messages)
    if not starts or fits(conversation):
        return conversation
    first = bisect_left(starts, True, hi=len(starts) - 1, key=lambda at: fits(from_turn(at)))
    return from_turn(starts[first])


def _turn_starts(messages: list[Message]) -> list[int]:
    """A turn starts with a user's message, unless that parts a call from its result."""
    called_at: dict[str, int] = {}
    starts: list[int] = []
    for index, message in enumerate(messages):
        called_at |= {call["id"]: index for call in message.get("tool_calls", ())}
        if message["role"] == "user":
            starts.append(index)
        elif message["role"] == "tool":
            while starts and starts[-1] > called_at.get(message.get("tool_call_id", ""), index):
                starts.pop()
    return starts
