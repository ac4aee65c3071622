"""A rendered chat to token ids, with control tokens only where the template wrote them."""

import secrets
from bisect import bisect_right
from collections.abc import Set

import tokenizers

from headrace.chat.quoting import RenderedChat


class ChatEncoder:
    def __init__(self, backend: tokenizers.Tokenizer, special_ids: Set[int]) -> None:
        self._backend = backend
        self._special_ids = special_ids
        self._added_ids = frozenset(backend.get_added_tokens_decoder())
        # The same model (shared, not copied), but its only added token is one nobody can guess.
        self._gap = f"<{secrets.token_hex(8)}>"
        self._plain = tokenizers.Tokenizer(backend.model)
        self._plain.normalizer = backend.normalizer
        self._plain.pre_tokenizer = backend.pre_tokenizer
        self._plain.add_special_tokens([self._gap])

    def encode(self, chat: RenderedChat) -> list[int]:
        """Adds no BOS: writing one is the template's job."""
        if not chat.quoted:
            return list(
                self._backend.encode_batch_fast([chat.text], add_special_tokens=False)[0].ids
            )
        texts, between = self._split_at_added_tokens(chat)
        # In one piece, since SentencePiece would give each separate text a leading space.
        [plain] = self._plain.encode_batch([self._gap.join(texts)])
        added = iter(between)
        token_ids = []
        for token, token_id in zip(plain.tokens, plain.ids, strict=True):
            if token == self._gap:
                token_ids.append(next(added))
            elif token_id in self._special_ids:
                # The vocabulary's own merges built a special token, so take it apart again.
                token_ids += [part.id for c in token for part in self._plain.model.tokenize(c)]
            else:
                token_ids.append(token_id)
        return token_ids

    def _split_at_added_tokens(self, chat: RenderedChat) -> tuple[list[str], list[int]]:
        """The runs of ordinary text, quoted special tokens included, and the ids between them."""
        [encoding] = self._backend.encode_batch([chat.text], add_special_tokens=False)
        texts, between, position = [], [], 0
        for token_id, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if token_id in self._added_ids and not (
                token_id in self._special_ids and _is_quoted(chat, start, end)
            ):
                texts.append(chat.text[position:start])
                between.append(token_id)
                position = end
        return [*texts, chat.text[position:]], between


def _is_quoted(chat: RenderedChat, start: int, end: int) -> bool:
    # By overlap, because a token may also take in the whitespace around it.
    index = bisect_right(chat.quoted, start, key=lambda span: span[1])
    return index < len(chat.quoted) and chat.quoted[index][0] < end
