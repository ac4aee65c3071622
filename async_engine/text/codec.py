"""Text to token ids and back."""

import codecs
import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any

from headrace.checks import check_unicode
from headrace.text.locality import locality_of
from headrace.text.spelling import spelling_of
from headrace.text.windows import Windows, is_long, turn_for

if TYPE_CHECKING:
    from transformers import TokenizersBackend

_TOKENS_PER_PIECE = 2**12


class TextCodec:
    """The part of a tokenizer that knows no chat. Any number of threads may use it at once."""

    def __init__(self, source: "TokenizersBackend") -> None:
        backend = source.backend_tokenizer
        # tokenizer.json can carry these over from training.
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = False
        self._source = source
        self._backend = backend
        decoder = backend.decoder
        self._spelling = spelling_of(
            {"type": "none"} if decoder is None else json.loads(decoder.__getstate__())
        )
        added = backend.get_added_tokens_decoder()
        special: dict[int, str] = {i: token.content for i, token in added.items() if token.special}
        self._bytes = {token_id: text.encode() for token_id, text in special.items()}
        bos = source.bos_token_id
        self._double_bos = [bos, bos] if backend.encode("").ids[:1] == [bos] else None
        vocabulary = backend.get_vocab()
        self._locality = locality_of(backend, vocabulary)
        self._windows = Windows(backend, self._locality)

        self.size: int = max(vocabulary.values()) + 1
        self.eos_token_id: int | None = source.eos_token_id
        self.special_ids = frozenset(special)
        self.added_ids: dict[str, int] = {token.content: i for i, token in added.items()}
        self.drops_first_space = self._spelling.drops_first_space

    def to_json(self) -> str:
        """As tokenizer.json would hold it."""
        return str(self._backend.to_str())

    def info(self) -> dict[str, Any]:
        """What a client needs to write prompts of its own."""
        names = ("eos_token", "bos_token", "pad_token", "chat_template")
        return {name: getattr(self._source, name) for name in names}

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """A raw prompt: special tokens are read as such, and BOS is added if it is due."""
        check_unicode("prompt", text)
        if self._locality and is_long(text):
            token_ids = self._windows.ids(text)
            if add_special_tokens:
                self._add_special_tokens(token_ids)
        else:
            encode = self._backend.encode_batch_fast  # Only the batch calls release the GIL.
            with turn_for(text):
                token_ids = encode([text], add_special_tokens=add_special_tokens)[0].ids
        if add_special_tokens and token_ids[:2] == self._double_bos:
            del token_ids[0]
        return token_ids

    def _add_special_tokens(self, token_ids: list[int]) -> None:
        """Those that the tokenizer puts around any text."""
        sample = self._backend.encode("a")
        own = [index for index, source in enumerate(sample.sequence_ids) if source is not None]
        token_ids[:0] = sample.ids[: own[0]]
        token_ids += sample.ids[own[-1] + 1 :]

    def encode_fragment(self, text: str) -> list[int]:
        """The rest of a word: no space is put before it, and no special token is made of it."""
        tokenize, spelled = self._backend.model.tokenize, self._spelling.spell(text)
        token_ids = [token.id for token in tokenize(spelled)]
        if self.special_ids.isdisjoint(token_ids):
            return token_ids
        return [token.id for character in spelled for token in tokenize(character)]

    def token_bytes(self, token_id: int) -> bytes:
        """The one place where an id becomes text. An id that has no token gives no bytes."""
        data = self._bytes.get(token_id)
        if data is None:
            token = self._backend.id_to_token(token_id) if 0 <= token_id < self.size else None
            if token is None:
                return b""
            data = self._bytes[token_id] = self._spelling.to_bytes(token)
        return data

    def joined_bytes(self, token_ids: Sequence[int]) -> bytes:
        try:
            return b"".join(map(self._bytes.__getitem__, token_ids))
        except KeyError:  # One is met for the first time.
            return b"".join(map(self.token_bytes, token_ids))

    def label(self, token_id: int) -> tuple[str, bytes]:
        """A token as logprobs show it. Only the bytes tell parts of characters apart."""
        data = self.token_bytes(token_id)
        return data.decode(errors="replace"), data

    def decode(self, token_ids: Iterable[int], skip_special_tokens: bool = True) -> str:
        """The UTF-8 decoding of the tokens' bytes, less the space SentencePiece puts first."""
        return "".join(self.decode_in_pieces(token_ids, skip_special_tokens))

    def decode_in_pieces(
        self, token_ids: Iterable[int], skip_special_tokens: bool
    ) -> Iterator[str]:
        """Short texts that `decode` would join."""
        hidden = self.special_ids if skip_special_tokens else frozenset()
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        unread, unwanted = iter(token_ids), " " if self.drops_first_space else ""
        while some := list(islice(unread, _TOKENS_PER_PIECE)):
            if text := decoder.decode(self.joined_bytes([i for i in some if i not in hidden])):
                yield text.removeprefix(unwanted)
                unwanted = ""
        yield decoder.decode(b"", final=True)
