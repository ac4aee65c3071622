"""A rendered chat to token ids, with control tokens only where the template wrote them."""

import secrets
from bisect import bisect_right
from collections.abc import Set
from functools import partial

import tokenizers

from headrace.chat.quoting import RenderedChat
from headrace.text.locality import Locality
from headrace.text.windows import Stretch, Windows

_GAP = -1


class ChatEncoder:
    def __init__(
        self, backend: tokenizers.Tokenizer, locality: Locality | None, special_ids: Set[int]
    ) -> None:
        self._windows = Windows(backend, locality)
        self._special_ids = special_ids
        self._added_ids = frozenset(backend.get_added_tokens_decoder())
        # The same model (shared, not copied), but its only added token is one nobody can guess.
        self._gap = f"<{secrets.token_hex(8)}>"
        self._plain = tokenizers.Tokenizer(backend.model)
        self._plain.normalizer = backend.normalizer
        self._plain.pre_tokenizer = backend.pre_tokenizer
        self._plain.add_special_tokens([self._gap])
        self._plain_windows = Windows(self._plain, locality)

    def encode(self, chat: RenderedChat) -> list[int]:
        """Adds no BOS: writing one is the template's job."""
        if not chat.quoted:
            return self._windows.ids(chat.text)
        texts, between, position = [], [], 0
        for token_id, start, end in self._windows.gather(chat.text, partial(self._added_in, chat)):
            texts.append(chat.text[position:start])
            between.append(token_id)
            position = end
        # In one piece, since SentencePiece would give each separate text a leading space.
        plain = self._gap.join([*texts, chat.text[position:]])
        added, seen = iter(between), dict[int, int]()
        token_ids = self._plain_windows.gather(plain, partial(self._plain_ids_in, seen))
        return [next(added) if token_id == _GAP else token_id for token_id in token_ids]

    def _added_in(self, chat: RenderedChat, stretch: Stretch) -> list[tuple[int, int, int]]:
        """Each added token's id, start and end. A quoted special token is ordinary text."""
        encoding, counted, added = stretch.encoding, stretch.tokens, []
        for token_id, span in zip(encoding.ids[counted], encoding.offsets[counted], strict=True):
            if token_id in self._added_ids:
                start, end = stretch.start + span[0], stretch.start + span[1]
                if not (token_id in self._special_ids and _is_quoted(chat, start, end)):
                    added.append((token_id, start, end))
        return added

    def _plain_ids_in(self, seen: dict[int, int], stretch: Stretch) -> list[int]:
        encoding, counted, token_ids = stretch.encoding, stretch.tokens, []
        for token, token_id in zip(encoding.tokens[counted], encoding.ids[counted], strict=True):
            if token == self._gap:
                token_ids.append(_GAP)
            elif token_id in self._special_ids:
                # The vocabulary's own merges built a special token, so take it apart again.
                token_ids += [part.id for c in token for part in self._plain.model.tokenize(c)]
            else:
                token_ids.append(seen.setdefault(token_id, token_id))
        return token_ids


def _is_quoted(chat: RenderedChat, start: int, end: int) -> bool:
    # By overlap, because a token may also take in the whitespace around it.
    index = bisect_right(chat.quoted, start, key=lambda span: span[1])
    return index < len(chat.quoted) and chat.quoted[index][0] < end
