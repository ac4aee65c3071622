"""Which replica gets a request. A wrong guess costs a prefill, and never changes a token."""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, islice
from typing import Protocol, TypeVar

from headrace.cache.block_pool import BLOCK_SIZE
from headrace.chat.prompt import Chat, as_chat

_BLOCK_CHARACTERS = 4 * BLOCK_SIZE
# This bounds the time that a huge prompt takes from the event loop.
_MAX_MARKS = 8192
_MAX_REMEMBERED = 1 << 17
# For a shared prefix, a replica may be busier than the idlest by two sequences or a quarter.
_SLACK_SEQUENCES, _SLACK_SHARE = 2, 0.25

Marks = list[int]
"""A hash for each block of a prompt, which stands for all before it too."""


@dataclass(frozen=True, slots=True)
class Wish:
    """What a request would like to find in a cache."""

    prompt: Marks
    conversation: Marks
    """Of `Chat.earlier_token_ids`."""


class Prefixes:
    """What a replica was given lately, and so probably still has in its cache."""

    def __init__(self, blocks: int) -> None:
        # A request is remembered twice: as it was given, and as token ids.
        self._capacity = min(2 * blocks, _MAX_REMEMBERED)
        self._marks: OrderedDict[int, None] = OrderedDict()

    def remember(self, marks: Marks) -> None:
        # Backwards, so that a prompt is forgotten from its end and what is left is a prefix.
        for mark in reversed(marks):
            self._marks[mark] = None
            self._marks.move_to_end(mark)
        while len(self._marks) > self._capacity:
            self._marks.popitem(last=False)

    def match(self, marks: Marks) -> int:
        return bisect_left(marks, True, key=lambda mark: mark not in self._marks)


class Candidate(Protocol):
    load: int
    prefixes: Prefixes


_C = TypeVar("_C", bound=Candidate)


def choose(replicas: Sequence[_C], wish: Wish) -> _C:
    """Among equals, the first."""
    if turns := wish.conversation:
        holders = [each for each in replicas if each.prefixes.match(turns) == len(turns)]
        if holders:
            return min(holders, key=lambda each: each.load)
    least = min(each.load for each in replicas)
    limit = least + max(_SLACK_SEQUENCES, least * _SLACK_SHARE)
    return min(
        (each for each in replicas if each.load <= limit),
        key=lambda each: (-each.prefixes.match(wish.prompt), each.load),
    )


def wish_of(prompt: object, salt: str | None) -> Wish:
    """Nothing is tokenized here, and nothing refused: both are the replica's work."""
    try:
        if chat := as_chat(prompt):
            earlier = token_marks(chat.earlier_token_ids, salt)
            return Wish(_chained(_chat_blocks(chat), salt), earlier)
        if isinstance(prompt, str):
            return Wish(_chained(_whole_blocks(prompt, _BLOCK_CHARACTERS), salt), [])
        return Wish(token_marks(prompt, salt) if isinstance(prompt, Sequence) else [], [])
    except (TypeError, RecursionError):
        return Wish([], [])


def token_marks(token_ids: Sequence[int], salt: str | None) -> Marks:
    return _chained(_whole_blocks(tuple(token_ids), BLOCK_SIZE), salt)


def _whole_blocks(items: Sequence[object], size: int) -> Iterator[object]:
    return (items[end - size : end] for end in range(size, len(items) + 1, size))


def _chat_blocks(chat: Chat) -> Iterator[object]:
    """A message's last block counts even if it is short, as the next turn repeats it whole."""
    for item in (*(chat.tools or ()), *chat.messages):
        text = repr(item)
        for start in range(0, len(text), _BLOCK_CHARACTERS):
            yield text[start : start + _BLOCK_CHARACTERS]


def _chained(blocks: Iterable[object], salt: str | None) -> Marks:
    first = islice(blocks, _MAX_MARKS)
    return list(accumulate(first, lambda mark, block: hash((mark, block)), initial=hash(salt)))[1:]
