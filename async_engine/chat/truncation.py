"""Drops a conversation's oldest turns."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate

from headrace.chat.conversation import Conversation, Message

# Both only steer the search, and cannot change its result.
_CHARACTERS_PER_TOKEN = 4
_CHARACTERS_AROUND_MESSAGE = 16
# Turns whose tokens are out of proportion to their text could make estimates creep.
_ESTIMATES = 6


def truncated(
    conversation: Conversation, tokens_of: Callable[[Conversation], int], room: int
) -> Conversation:
    """As many of the latest turns as fit, and the last one even if it does not."""
    messages = conversation.messages
    if not (turns := _turn_starts(messages)):
        return conversation
    starts = sorted({0, *turns}, reverse=True)

    def from_turn(index: int) -> Conversation:
        system = [message for message in messages[: starts[index]] if message["role"] == "system"]
        return replace(conversation, messages=system + messages[starts[index] :])

    tails = [0, *accumulate(map(_characters, reversed(messages)))]
    sizes = [tails[len(messages) - start] for start in starts]
    return from_turn(_last_that_fits(sizes, lambda index: tokens_of(from_turn(index)), room))


def _last_that_fits(sizes: list[int], tokens_at: Callable[[int], int], room: int) -> int:
    """Each try tokenizes up to a whole context, so the earlier ones are used to aim the next."""
    fits, too_long = 0, len(sizes)
    last_size = last_tokens = tries = 0
    aim: float = room * _CHARACTERS_PER_TOKEN
    while too_long - fits > 1:
        if tries < _ESTIMATES:
            index = min(max(bisect_right(sizes, aim) - 1, fits + 1), too_long - 1)
        else:
            index = min((fits + too_long) // 2, 2 * fits + 1)
        size, tokens = sizes[index], tokens_at(index)
        fits, too_long = (index, too_long) if tokens <= room else (fits, index)
        if tokens != last_tokens:
            aim = size + (room - tokens) * (size - last_size) / (tokens - last_tokens)
        last_size, last_tokens, tries = size, tokens, tries + 1
    return fits


def _characters(message: Message) -> int:
    calls = (call["function"]["arguments"] for call in message.get("tool_calls", ()))
    return sum(len(text) + _CHARACTERS_AROUND_MESSAGE for text in (message["content"], *calls))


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
