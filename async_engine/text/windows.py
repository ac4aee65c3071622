"""Tokenizes a long text in little memory, with the ids that it gets as a whole.

The tokenizers library takes up to 300 bytes for each byte of text. So it is shown overlapping
windows, and these are joined at a token on which both agree. That is exact: words are decided
from left to right, and a row of BPE tokens is right if each pair of neighbours is.
"""

import threading
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, TypeVar, cast

import tokenizers

from headrace.text.heap import trim_heap
from headrace.text.locality import REACH, Locality

LONG_CHARACTERS = 2**17
"""Up to here a text takes tens of megabytes at most, and is quicker to read whole."""
WINDOW_CHARACTERS = 2**15
OVERLAP_TOKENS = 256
_AGREEING_TOKENS = 5
"""Longer than a contraction or a group of digits, in which two readings could be out of step."""

T = TypeVar("T")

_turns: defaultdict[int, threading.Lock] = defaultdict(threading.Lock)


class Stretch(NamedTuple):
    """The tokens of a window that count."""

    encoding: tokenizers.Encoding
    tokens: slice
    start: int
    """Where in the text the encoding's offsets count from."""


class Windows:
    def __init__(self, backend: tokenizers.Tokenizer, locality: Locality | None) -> None:
        self._backend = backend
        self._locality = locality

    def ids(self, text: str) -> list[int]:
        """The tokenizer adds none of its own."""
        seen: dict[int, int] = {}

        def ids_in(stretch: Stretch) -> list[int]:
            token_ids = stretch.encoding.ids[stretch.tokens]
            # One object for each id, as an int takes four times the room of its place in a list.
            return list(map(seen.setdefault, token_ids, token_ids))

        return self.gather(text, ids_in, with_offsets=False)

    def gather(
        self, text: str, pick: Callable[[Stretch], list[T]], *, with_offsets: bool = True
    ) -> list[T]:
        """All that `pick` takes from the text's stretches. It may be shown a token twice."""
        if self._locality and is_long(text):
            picked = self._join(text, pick, self._locality)
            if picked is not None:
                return picked
        # Only the batch calls release the GIL.
        encode = self._backend.encode_batch if with_offsets else self._backend.encode_batch_fast
        with turn_for(text):
            return pick(Stretch(encode([text], add_special_tokens=False)[0], slice(None), 0))

    def _join(
        self, text: str, pick: Callable[[Stretch], list[T]], locality: Locality
    ) -> list[T] | None:
        """None if two windows have no place to join, as in a huge run of blank lines."""
        picked: list[T] = []
        window, first = _Window(self._backend, text, 0), 0
        while window.end < len(text):
            overlap = window.overlap(first)
            if not overlap:
                return None
            following = _Window(self._backend, text, window.place_to_resume(overlap))
            seam = _seam(text, window, overlap, following, locality)
            if seam is None:
                return None
            picked += pick(Stretch(window.encoding, slice(first, seam[0]), window.start))
            window, first = following, seam[1]
        picked += pick(Stretch(window.encoding, slice(first, None), window.start))
        return picked


def is_long(text: str) -> bool:
    return len(text) > LONG_CHARACTERS


@contextmanager
def turn_for(text: str) -> Iterator[None]:
    """For work on a whole text. Long ones of a like size wait for each other, and for no others."""
    if not is_long(text):
        yield
        return
    with _turns[len(text).bit_length() // 2]:
        yield
        trim_heap()


class _Token(NamedTuple):
    id: int
    start: int
    end: int
    begins_character: bool
    begins_word: bool


class _Window:
    def __init__(self, backend: tokenizers.Tokenizer, text: str, start: int) -> None:
        self.start, self.end = start, min(len(text), start + WINDOW_CHARACTERS)
        self.text = text[start : self.end]
        [self.encoding] = backend.encode_batch([self.text], add_special_tokens=False)
        self._ids = self.encoding.ids

    def __len__(self) -> int:
        return len(self._ids)

    def token(self, index: int) -> _Token:
        """Any but the first."""
        chars = cast("Callable[[int], tuple[int, int]]", self.encoding.token_to_chars)
        word = self.encoding.token_to_word
        (start, end), (_, end_before) = chars(index), chars(index - 1)
        return _Token(
            self._ids[index],
            self.start + start,
            self.start + end,
            end_before <= start < end,
            word(index) != word(index - 1),
        )

    def overlap(self, first: int) -> range:
        """The last tokens that are out of reach of the window's end, all in its second half."""
        low, high = (
            bisect_left(range(len(self)), place, 1, key=lambda index: self.token(index).start)
            for place in ((self.start + self.end) // 2, self.end - REACH)
        )
        return range(max(first + 1, low, high - OVERLAP_TOKENS), high - 1)

    def place_to_resume(self, overlap: range) -> int:
        """At a word if possible, so that groups of digits are counted from the same place."""
        tokens = [self.token(index) for index in overlap[:_AGREEING_TOKENS]]
        return next((token for token in tokens if token.begins_word), tokens[0]).start


def _seam(
    text: str, left: _Window, overlap: range, right: _Window, locality: Locality
) -> tuple[int, int] | None:
    """The index in each window of a token where the right one can take over."""
    trusts_offsets = locality.spells(left.text) and locality.spells(right.text)
    theirs = 1
    for ours in overlap[:-_AGREEING_TOKENS]:
        token = left.token(ours)
        while theirs < len(right) and right.token(theirs).start < token.start:
            theirs += 1
        if theirs + _AGREEING_TOKENS > len(right):
            break
        if (
            token.begins_character
            and (token.begins_word or trusts_offsets)
            # A run that began before this window was looked at for the last seam.
            and locality.settles(text[left.start : token.start], text[token.start : token.end])
            and all(
                left.token(ours + step) == right.token(theirs + step)
                for step in range(_AGREEING_TOKENS)
            )
        ):
            return ours, theirs
    return None
