"""The engine's deltas as the `choices` of a text completion."""

from collections.abc import Iterable, Sequence

import msgspec

from headrace import Delta, Logprob, Stream, Tokenizer
from headrace.api.completions.text_request import TextRequest
from headrace.api.logprobs import by_token_id, encoded_items, finite, id_label, label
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
    logprobs: TextLogprobs | dict[str, msgspec.Raw] | None
    finish_reason: str | None
    stop_reason: str | int | None = None
    token_ids: list[int] | None = None
    prompt_token_ids: list[int] | None = None
    prompt_logprobs: msgspec.Raw | None = None


class TextRenderer:
    whole_object = chunk_object = "text_completion"

    def __init__(
        self, request: TextRequest, tokenizer: Tokenizer | None, streams: Sequence[Stream]
    ) -> None:
        self._request = request
        self._tokenizer = tokenizer if request.params.detokenize else None
        self._streams = streams
        self._prompts: dict[int, _PromptPart] = {}
        self._text_offsets: dict[int, int] = {}

    def read_prompt(self, position: int, logprobs: list[Logprob | None] | None) -> None:
        prompt, token_ids = (
            self._request.prompts[position],
            self._streams[position].prompt_token_ids,
        )
        part = _PromptPart(self._request, self._tokenizer, prompt, token_ids, logprobs or [])
        self._prompts[position] = part

    def render(self, index: int, delta: Delta) -> list[TextPiece]:
        request = self._request
        logprobs = None if request.params.logprobs is None else TextLogprobs()
        piece = TextPiece(index, delta.text, logprobs, delta.finish_reason, delta.stop_reason)
        if request.return_token_ids:
            piece.token_ids = delta.token_ids
        if is_first := index not in self._text_offsets:
            self._text_offsets[index] = len(self._prompts[index // request.params.n].text)
        if logprobs is not None:
            records, offset = delta.logprobs or (), self._text_offsets[index]
            self._text_offsets[index] = _add_logprobs(logprobs, records, request, offset)
        return [self._with_prompt(piece) if is_first and request.fields.stream else piece]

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
        return self._with_prompt(whole)

    def _with_prompt(self, piece: TextPiece) -> TextPiece:
        """Only as a piece is sent, or each choice would hold a copy of its prompt till then."""
        prompt = self._prompts[position := piece.index // self._request.params.n]
        prompt.add_to(piece)
        if not prompt.choices_left:
            del self._prompts[position]
        return piece


class _PromptPart:
    """What each of a prompt's choices says about it, encoded once for all of them."""

    def __init__(
        self,
        request: TextRequest,
        tokenizer: Tokenizer | None,
        prompt: str | list[int],
        token_ids: list[int],
        records: list[Logprob | None],
    ) -> None:
        self.choices_left = request.params.n
        self.text = _prompt_text(tokenizer, prompt) if request.echo else ""
        self._token_ids = token_ids if request.return_token_ids else None
        count = request.prompt_logprobs
        self._logprobs = None if count is None else by_token_id(records, count)
        self._echoed_columns: dict[str, bytes] = {}
        if request.echo and request.params.logprobs is not None:
            first = Logprob(token_ids[0], 0.0, 1)
            if tokenizer and not request.params.logprobs_as_token_ids:
                first = Logprob(token_ids[0], 0.0, 1, *tokenizer.label(token_ids[0]))
            self._echo(request, [first, *filter(None, records)])

    def add_to(self, piece: TextPiece) -> None:
        self.choices_left -= 1
        piece.text = self.text + piece.text
        piece.prompt_token_ids, piece.prompt_logprobs = self._token_ids, self._logprobs
        if self._echoed_columns:
            piece.logprobs = {
                name: _extended(echoed, getattr(piece.logprobs, name))
                for name, echoed in self._echoed_columns.items()
            }

    def _echo(self, request: TextRequest, records: list[Logprob]) -> None:
        echoed = TextLogprobs()
        # A tokenizer may put BOS and a space before the text, and those are not echoed.
        offset = min(0, len(self.text) - sum(map(_characters, records)))
        _add_logprobs(echoed, records, request, offset)
        # Nothing predicts the first token.
        echoed.token_logprobs[0] = echoed.top_logprobs[0] = None
        for name, column in msgspec.structs.asdict(echoed).items():
            self._echoed_columns[name] = encoded_items(column)


def _prompt_text(tokenizer: Tokenizer | None, prompt: str | list[int]) -> str:
    if isinstance(prompt, str):
        return prompt
    return tokenizer.decode(prompt, skip_special_tokens=False) if tokenizer else ""


def _extended(encoded: bytes, more: list[object]) -> msgspec.Raw:
    return msgspec.Raw(b"[%b%b%b]" % (encoded, b"," if more else b"", encoded_items(more)))


def _add_logprobs(
    logprobs: TextLogprobs, records: Iterable[Logprob], request: TextRequest, text_offset: int
) -> int:
    """Returns the offset of the text that follows."""
    for record in records:
        logprobs.tokens.append(label(record))
        logprobs.token_logprobs.append(finite(record))
        logprobs.top_logprobs.append(_by_label(record, request.params.logprobs or 0))
        logprobs.text_offset.append(max(0, text_offset))
        text_offset += _characters(record)
    return text_offset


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
