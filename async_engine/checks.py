"""Checks on a caller's values. Each refusal names the field."""

import json
import math
from collections.abc import Collection, Mapping
from typing import Any

import msgspec

from headrace.errors import InvalidRequest

MAX_DEPTH = 100
"""Of JSON. Templates and the grammar's compiler recurse into it."""
MAX_SCHEMA_SIZE = 2**20
"""Of a schema, a regex or a set of tools. The option and the flag for that start from it."""
_QUOTED = 120


def checked(param: str, value: object, kind: Any) -> Any:
    """Return `value` as the annotated type `kind`, or refuse it by name."""
    try:
        if isinstance(value, str):
            value.encode()  # A lone surrogate is no text, and Rust refuses it.
        return msgspec.convert(value, kind)
    except Exception as error:  # Converting calls the value's own methods, which may raise.
        reason = str(error).encode(errors="backslashreplace").decode()
        if len(reason) > 2 * _QUOTED:  # It may quote the value, and ends with where that lies.
            reason = f"{reason[:_QUOTED]}...{reason[-_QUOTED:]}"
        raise InvalidRequest(f"{param} is {_brief(value)}: {reason}", param) from None


def check_unicode(param: str, text: str) -> None:
    """Python allows strings that UTF-8 does not."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidRequest(
            f"{param} holds the lone surrogate U+{ord(text[error.start]):04X}: send valid Unicode",
            param,
        ) from None


def json_copy(param: str, value: object, depth: int = 0) -> Any:
    """The value in plain dicts and lists. What JSON cannot hold is refused."""
    if depth > MAX_DEPTH:
        raise InvalidRequest(too_deep(param, MAX_DEPTH), param)
    if isinstance(value, str):
        check_unicode(param, value)
    elif isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {json_copy(param, k): json_copy(param, v, depth + 1) for k, v in value.items()}
    elif isinstance(value, list | tuple):
        return [json_copy(param, item, depth + 1) for item in value]
    elif isinstance(value, int) and value.bit_length() > 1024:
        raise InvalidRequest(f"{param} holds a number too large for JSON", param)
    elif not (math.isfinite(value) if isinstance(value, float) else isinstance(value, int | None)):
        raise InvalidRequest(f"{param} holds a {type(value).__name__} that is not JSON", param)
    return value


def too_deep(what: str, limit: int) -> str:
    return f"{what} is nested more than {limit} deep"


def json_text(param: str, value: object) -> str:
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
        text.encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequest(f"{param} is not JSON: {error}", param) from None
    return text


def is_json(text: str | bytearray) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def check_token_ids(param: str, token_ids: Collection[int], vocab_size: int) -> None:
    for extreme in (min(token_ids, default=0), max(token_ids, default=0)):
        if not 0 <= extreme < vocab_size:
            raise InvalidRequest(
                f"{param} holds token id {_brief(extreme)} but ids run from 0 to {vocab_size - 1}",
                param,
            )


def _brief(value: object) -> str:
    """Numbers are quoted. Anything else may be huge or private, so it is not."""
    if isinstance(value, float) or (isinstance(value, int) and value.bit_length() <= 128):
        return repr(value)
    return f"an invalid {type(value).__name__}"
