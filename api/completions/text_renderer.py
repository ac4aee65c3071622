"""The engine's deltas as the `choices` of a text completion."""

from collections.abc import Sequence

import msgspec

from headrace import Delta, Logprob, Stream, Tokenizer
from headrace.api.completions.text_request import TextRequest
from headrace.api.logprobs import by_token_id, finite, id_label, label
from headrace.api.wire import Json


class TextLogprobs(msgspec.Struct):
    """Lists with one entry for each token."""

    tokens: list[str] = []
    token_logprobs: list[float | None] = []
    top_logprobs: list[dict[str, float] | None] = []
    text_offset: list[int] = []


class TextPiece(msgspec.Struct, omit_defaults=True):
    """A piece of one choice, or all of it."""

    index: int
    text: str
    logprobs: TextLogprobs | None
    finish_reason: str | None
    stop_reason: str | int | None = None
    token_ids: list[int] | None = None
    prompt_token_ids: list[int] | None = None
    prompt_logprobs: list[dict[int, Json] | None] | None = None


class TextRenderer:
    whole_object = chunk_object = "text_completion"

    def __init__(
        self, request: TextRequest, tokenizer: Tokenizer | None, streams: Sequence[Stream]
    ) -> None:
        n = request.params.n
        self._renderers = [
            ChoiceRenderer(request, index, prompt, streams[position].prompt_token_ids, tokenizer)
            for position, prompt in enumerate(request.prompts)
            for index in range(position * n, (position + 1) * n)
        ]

    def render(self, index: int, delta: Delta) -> list[TextPiece]:
        return [self._renderers[index].render(delta)]

    def about_prompt(self) -> Json:
        """There may be many prompts, so each choice tells of its own."""
        return {}

    def joined(self, pieces: list[TextPiece]) -> TextPiece:
        whole = msgspec.structs.replace(
            pieces[0],
            text="".join(piece.text for piece in pieces),
            finish_reason=pieces[-1].finish_reason,
            stop_reason=pieces[-1].stop_reason,
        )
        if whole.token_ids is not None:
            whole.token_ids = [token for piece in pieces for token in piece.token_ids or ()]
        if whole.logprobs is not None:
            whole.logprobs = TextLogprobs()
            for column in TextLogprobs.__struct_fields__:
                for piece in pieces:
                    getattr(whole.logprobs, column).extend(getattr(piece.logprobs, column))
        return whole


class ChoiceRenderer:
    """Turns the deltas of one choice into pieces. The first piece carries the prompt's share."""

    def __init__(
        self,
        request: TextRequest,
        index: int,
        prompt: str | list[int],
        prompt_token_ids: list[int],
        tokenizer: Tokenizer | None,
    ) -> None:
        self._request = request
        self._index = index
        self._prompt = prompt
        self._prompt_token_ids = prompt_token_ids
        self._tokenizer = tokenizer if request.params.detokenize else None
        self._is_first = True
        self._text_offset = 0

    def render(self, delta: Delta) -> TextPiece:
        request = self._request
        logprobs = None if request.params.logprobs is None else TextLogprobs()
        piece = TextPiece(self._index, delta.text, logprobs, delta.finish_reason, delta.stop_reason)
        if request.return_token_ids:
            piece.token_ids = delta.token_ids
        if self._is_first:
            self._is_first = False
            self._add_prompt(piece, delta.prompt_logprobs or [])
        if logprobs is not None:
            for record in delta.logprobs or ():
                self._add_logprob(logprobs, record)
        return piece

    def _add_prompt(self, piece: TextPiece, records: list[Logprob | None]) -> None:
        request = self._request
        if request.return_token_ids:
            piece.prompt_token_ids = self._prompt_token_ids
        if (count := request.prompt_logprobs) is not None:
            piece.prompt_logprobs = by_token_id(records, count)
        if not request.echo:
            return
        prompt_text = self._prompt_text()
        piece.text = prompt_text + piece.text
        if piece.logprobs is not None:
            scored = [self._first_prompt_token(), *filter(None, records)]
            # A tokenizer may put BOS and a space before the text, and those are not echoed.
            self._text_offset = min(0, len(prompt_text) - sum(map(_characters, scored)))
            for record in scored:
                self._add_logprob(piece.logprobs, record)
            # Nothing predicts the first token.
            piece.logprobs.token_logprobs[0] = piece.logprobs.top_logprobs[0] = None
            self._text_offset = len(prompt_text)

    def _prompt_text(self) -> str:
        if isinstance(self._prompt, str):
            return self._prompt
        if self._tokenizer is None:
            return ""
        return self._tokenizer.decode(self._prompt, skip_special_tokens=False)

    def _first_prompt_token(self) -> Logprob:
        token_id = self._prompt_token_ids[0]
        if self._tokenizer is None or self._request.params.logprobs_as_token_ids:
            return Logprob(token_id, 0.0, 1)
        return Logprob(token_id, 0.0, 1, *self._tokenizer.label(token_id))

    def _add_logprob(self, logprobs: TextLogprobs, record: Logprob) -> None:
        logprobs.tokens.append(label(record))
        logprobs.token_logprobs.append(finite(record))
        logprobs.top_logprobs.append(_by_label(record, self._request.params.logprobs or 0))
        logprobs.text_offset.append(max(0, self._text_offset))
        self._text_offset += _characters(record)


def _characters(record: Logprob) -> int:
    """A character counts for the token that holds its first byte."""
    return sum(byte & 0xC0 != 0x80 for byte in record.token_bytes or b"")


def _by_label(record: Logprob, count: int) -> dict[str, float]:
    """The top alternatives and the token itself. One whose label is taken goes by its id."""
    own_label = label(record)
    entries: dict[str, float] = {}
    for other in record.top[:count]:
        key = label(other)
        if other.token_id != record.token_id and (key == own_label or key in entries):
            key = id_label(other.token_id)
        entries[key] = finite(other)
    entries[own_label] = finite(record)
    return entries
