"""Chat messages to text, through the model's template."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal

import tokenizers
from msgspec import Meta, Struct

from headrace.sampler.validation import InvalidRequest, checked
from headrace.text.unicode import check_unicode

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_INDEX_DIGITS = 6


class _TextPart(Struct):
    type: Literal["text"]
    text: str


class _Message(Struct, forbid_unknown_fields=True):
    role: Annotated[str, Meta(min_length=1)]
    content: str | list[_TextPart]
    name: str | None = None

    def for_template(self) -> dict[str, str]:
        content = self.content
        fields = {
            "role": "system" if self.role == "developer" else self.role,
            "content": content if isinstance(content, str) else "".join(p.text for p in content),
        }
        return fields if self.name is None else fields | {"name": self.name}


@dataclass(frozen=True, slots=True)
class RenderedChat:
    text: str
    quoted: tuple[tuple[int, int], ...] = ()
    """The (start, end) of each special token's text that a message wrote, not the template."""


class ChatTemplate:
    """Renders messages, and keeps track of the special-token text that they bring with them.

    The template is given a placeholder for each such piece of text. That shows where the piece
    ends up, however the template trims, repeats or reorders what it is given.
    """

    def __init__(self, source: "PreTrainedTokenizerBase", special_texts: Sequence[str]) -> None:
        self._source = source
        self._special_texts = special_texts
        # With no vocabulary but these, a tokenizer is a linear-time search that frees the GIL.
        self._finder = tokenizers.Tokenizer(tokenizers.models.WordLevel({"": 0}, unk_token=""))
        self._finder.add_special_tokens(list(special_texts))
        self._index_of = {self._finder.token_to_id(t): i for i, t in enumerate(special_texts)}

    def render(self, messages: Sequence[Mapping[str, Any]]) -> RenderedChat:
        """The conversation, followed by the opening of the assistant's reply."""
        conversation = _checked_messages(messages)
        if not self._source.chat_template:
            raise InvalidRequest(
                "messages need a chat template and this model has none: send a text prompt",
                "messages",
            )
        # Digits pass unchanged through filters such as `upper` and `tojson`.
        marker = f"9{secrets.randbits(64):020}"
        texts = [text for message in conversation for text in message.values()]
        masked = iter(self._mask(texts, marker))
        text = self._apply([{key: next(masked) for key in message} for message in conversation])
        return self._unmask(text, marker)

    def _apply(self, conversation: list[dict[str, str]]) -> str:
        try:
            text = self._source.apply_chat_template(
                conversation, tokenize=False, add_generation_prompt=True
            )
        except Exception as error:  # A template is a program, and can raise anything.
            raise InvalidRequest(
                f"the model's chat template refused the messages: {error}", "messages"
            ) from error
        return str(text)

    def _mask(self, texts: list[str], marker: str) -> list[str]:
        masked = []
        for text, found in zip(texts, self._finder.encode_batch(texts), strict=True):
            pieces, position = [], 0
            for token_id, (start, end) in zip(found.ids, found.offsets, strict=True):
                if (index := self._index_of.get(token_id)) is not None:
                    pieces += [text[position:start], f"{marker}{index:0{_INDEX_DIGITS}}"]
                    position = end
            masked.append("".join(pieces) + text[position:])
        return masked

    def _unmask(self, text: str, marker: str) -> RenderedChat:
        first, *rest = text.split(marker)
        pieces, quoted, position = [first], [], len(first)
        for piece in rest:
            special = self._special_texts[int(piece[:_INDEX_DIGITS])]
            quoted.append((position, position + len(special)))
            pieces.append(special + piece[_INDEX_DIGITS:])
            position += len(pieces[-1])
        return RenderedChat("".join(pieces), tuple(quoted))


def _checked_messages(messages: object) -> list[dict[str, str]]:
    given = checked("messages", messages, Annotated[list[dict[str, Any]], Meta(min_length=1)])
    # SDKs write the fields that a message does not use as null.
    used = [{key: value for key, value in m.items() if value is not None} for m in given]
    conversation = [m.for_template() for m in checked("messages", used, list[_Message])]
    for message in conversation:
        for text in message.values():
            check_unicode("messages", text)
    return conversation
