"""The text of one sequence, made as its tokens come."""

import codecs
from collections.abc import Callable, Collection, Sequence
from itertools import starmap

from headrace.text.codec import TextCodec
from headrace.text.stop_matcher import StopMatcher

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class TextStream:
    """Joined, the pieces equal `TextCodec.decode` of the same ids, cut before the first stop.

    Stop strings are matched against the text of every token, hidden special tokens included.

    SentencePiece starts a text with a space that decoding drops. It is dropped here when the
    output starts a text: when `prompt` is empty or ends in a special token. Otherwise the output
    continues the prompt, and keeps its space. For a chat reply pass an empty `prompt`, since
    some templates end in ordinary text, such as `[/INST]`.

    `listener` is given the text before the first stop, hidden or not, and told which it is.
    `marks` are the texts for which it matters to the caller in which token they end.
    """

    def __init__(
        self,
        codec: TextCodec,
        prompt: Sequence[int],
        *,
        stop: Sequence[str],
        skip_special_tokens: bool,
        listener: Callable[[str, bool], None] | None = None,
        marks: Sequence[str] = (),
    ) -> None:
        self._listener = listener
        self._codec = codec
        self._hidden_ids = codec.special_ids if skip_special_tokens else frozenset()
        self._utf8 = _Utf8Decoder(errors="replace")
        self._matcher = StopMatcher(stop) if stop else None
        self._openers = frozenset(text[0] for text in stop)
        self._telling_bytes = _last_bytes({*self._openers, *(text[-1] for text in marks)})
        self._held: list[tuple[str, bool]] = []  # Characters not yet cleared, and if hidden.
        self._may_stop = True
        starts_text = not prompt or prompt[-1] in codec.special_ids
        self._drop_space = codec.drops_first_space and starts_text
        self._follows_hidden = False

    @property
    def stopped_at(self) -> str | None:
        """The stop string that ended the text, if one has."""
        return self._matcher.match if self._matcher else None

    def push(self, token_id: int, may_stop: bool = True) -> str:
        """Return the text that can now be shown.

        Without `may_stop`, a stop string that ends in this token is ordinary text.
        """
        self._may_stop = may_stop
        data = self._codec.token_bytes(token_id)
        if token_id in self._hidden_ids:
            self._follows_hidden = True
            # Not through the decoder: a character may be waiting there for its next byte.
            return self._release(data.decode(), hidden=True)
        return self._show(self._utf8.decode(data))

    def push_run(self, token_ids: list[int]) -> str | None:
        """Like `push` for each, unless they might touch a stop or end a mark. Then give None."""
        data = self._codec.joined_bytes(token_ids)
        if (
            self._held
            or not self._hidden_ids.isdisjoint(token_ids)
            or data.translate(None, self._telling_bytes) != data
        ):
            return None
        return self._show(self._utf8.decode(data))

    def flush(self) -> str:
        """Return what was held back, with U+FFFD for a character that was never finished."""
        text = self._show(self._utf8.decode(b"", final=True))
        if self.stopped_at is None:
            text += "".join(starmap(self._give, self._held))
        self._held.clear()
        return text

    def _show(self, text: str) -> str:
        if self._drop_space and text:
            self._drop_space = False
            if text.startswith(" "):
                # Had the tokens before it been shown, this space would be too, so stops see it.
                seen = " " if self._follows_hidden else ""
                return self._release(seen, hidden=True) + self._release(text[1:])
        return self._release(text)

    def _release(self, text: str, hidden: bool = False) -> str:
        if self._matcher is None:
            return self._give(text, hidden)
        if self._matcher.match is not None:
            return ""
        if not self._held and self._openers.isdisjoint(text):
            return self._give(text, hidden)
        self._held += [(character, hidden) for character in text]
        cleared = self._matcher.feed(text, self._may_stop)
        shown = "".join(starmap(self._give, self._held[:cleared]))
        del self._held[:cleared]
        return shown

    def _give(self, text: str, hidden: bool) -> str:
        if self._listener:
            self._listener(text, hidden)
        return "" if hidden else text


def _last_bytes(characters: Collection[str]) -> bytes:
    # The mark for a broken character can come of any byte.
    if "\N{REPLACEMENT CHARACTER}" in characters:
        return bytes(range(256))
    return bytes({each.encode(errors="surrogatepass")[-1] for each in characters})
