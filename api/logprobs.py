"""How any route spells a token and its logprob."""

from headrace import Logprob

LOWEST_LOGPROB = -9999.0
"""Stands for minus infinity, which JSON cannot hold."""


def finite(record: Logprob) -> float:
    return max(record.logprob, LOWEST_LOGPROB)


def id_label(token_id: int) -> str:
    return f"token_id:{token_id}"


def label(record: Logprob) -> str:
    """The token's text. A piece of a character is spelled in bytes, as OpenAI does."""
    if record.token is None or record.token_bytes is None:
        return id_label(record.token_id)
    try:
        record.token_bytes.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in record.token_bytes)
    return record.token


def with_bytes(record: Logprob) -> dict[str, object]:
    """The entry that the Responses API gives for one token."""
    return {**_entry(record), "top_logprobs": [_entry(other) for other in record.top]}


def _entry(record: Logprob) -> dict[str, object]:
    token_bytes = list(record.token_bytes or b"")
    return {"token": label(record), "logprob": finite(record), "bytes": token_bytes}
