"""Keeps an earlier request's token ids for as long as a new prompt says the same.

Generated ids often differ from their text tokenized again, and only the same ids hit the cache.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import accumulate, takewhile

from headrace.chat.prompt import Messages
from headrace.errors import InvalidRequest
from headrace.text.codec import TextCodec

_FIRST_SPECIAL = 0x100


class Chainer:
    """Compares tokens by their symbols: one for each byte, and one for a whole special token.

    So a special token never matches its own text, whichever side quotes it.
    """

    def __init__(self, codec: TextCodec, encode_chat: Callable[[Messages], list[int]]) -> None:
        self._codec = codec
        self._encode_chat = encode_chat

    def chain(self, earlier: Sequence[int], fresh: list[int]) -> list[int]:
        """Ids that say what `fresh` says, and begin with as many of `earlier` as can be."""
        pieces = [self._symbols(token_id) for token_id in fresh]
        symbols = "".join(pieces)
        kept, cut = self._match(earlier, symbols)
        # The cut may fall inside a fresh token, whose rest is then tokenized by itself.
        starts = [0, *accumulate(map(len, pieces))]
        resume = bisect_left(starts, cut)
        while not _between_characters(symbols, starts[resume]):
            resume += 1
        # A vocabulary that lacks some bytes leaves stray ones behind.
        rest = symbols[cut : starts[resume]].encode("latin-1").decode(errors="ignore")
        return [*earlier[:kept], *self._codec.encode_fragment(rest), *fresh[resume:]]

    def _match(self, earlier: Sequence[int], symbols: str) -> tuple[int, int]:
        """How many ids match, and how many symbols they cover. Both end with a whole character."""
        kept = cut = position = 0
        for count, token_id in enumerate(earlier, 1):
            piece = self._symbols(token_id)
            if not piece:
                break
            if not symbols.startswith(piece, position):
                # SentencePiece starts a reply with a space that the reply's text does not have.
                is_dropped = piece[0] == " " and self._starts_reply(symbols, position)
                piece = piece[1:]
                if not (is_dropped and count == kept + 1 and symbols.startswith(piece, position)):
                    break
            position += len(piece)
            if piece and _between_characters(symbols, position):
                kept, cut = count, position
        return kept, cut

    def _starts_reply(self, symbols: str, position: int) -> bool:
        if not self._codec.drops_first_space or not position:
            return False
        # What comes before a reply to a tool's result is not known, but it is a special token.
        follows_special = ord(symbols[position - 1]) >= _FIRST_SPECIAL
        return follows_special or symbols.endswith(self._reply_openings, 0, position)

    @cached_property
    def _reply_openings(self) -> tuple[str, ...]:
        """What the template writes between a user's message and the reply, if anything."""
        with suppress(InvalidRequest):
            prompts = [self._encode_chat([{"role": "user", "content": c}]) for c in "ab"]
            backwards = ("".join(map(self._symbols, token_ids))[::-1] for token_ids in prompts)
            shared = takewhile(lambda pair: pair[0] == pair[1], zip(*backwards, strict=False))
            if ending := "".join(symbol for symbol, _ in shared):
                return (ending[::-1],)
        return ()

    def _symbols(self, token_id: int) -> str:
        if token_id in self._codec.special_ids:
            return chr(_FIRST_SPECIAL + token_id)
        return self._codec.token_bytes(token_id).decode("latin-1")


def _between_characters(symbols: str, position: int) -> bool:
    return not "\x80" <= symbols[position : position + 1] <= "\xbf"
