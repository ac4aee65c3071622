"""How any route spells a token and its logprob."""

from collections.abc import Iterable

from msgspec import Raw

from headrace import Logprob
from headrace.api.wire import Json, encode

LOWEST_LOGPROB = -9999.0
"""Stands for minus infinity, which JSON cannot hold."""


def finite(record: Logprob) -> float:
    return max(record.logprob, LOWEST_LOGPROB)


def id_label(token_id: int) -> str:
    return f"token_id:{token_id}"


def label(record: Logprob) -> str:
    return id_label(record.token_id) if record.token_bytes is None else spelled(record.token_bytes)


def spelled(token_bytes: bytes) -> str:
    """The token's text. A piece of a character is spelled in bytes, as OpenAI does."""
    try:
        return token_bytes.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token_bytes)


def by_token_id(records: list[Logprob | None], count: int) -> Raw:
    """vLLM's shape for prompt logprobs, with the prompt's own token first at each position."""
    positions = (
        record and {each.token_id: _ranked(each) for each in (record, *record.top[:count])}
        for record in records
    )
    return Raw(b"[%b]" % encoded_items(positions))


def encoded_items(items: Iterable[object]) -> bytes:
    """The inside of a JSON array. Made an item at a time, it lets other threads run meanwhile."""
    return b",".join([encode(item) for item in items])


def _ranked(record: Logprob) -> Json:
    return {"logprob": finite(record), "rank": record.rank, "decoded_token": record.token}


def with_bytes(record: Logprob) -> dict[str, object]:
    """The entry that chat completions and Responses give for one token."""
    return {**_entry(record), "top_logprobs": [_entry(other) for other in record.top]}


def _entry(record: Logprob) -> dict[str, object]:
    token_bytes = list(record.token_bytes or b"")
    return {"token": label(record), "logprob": finite(record), "bytes": token_bytes}
