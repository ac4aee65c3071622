"""How a request's fields are checked, and the error that says which one is wrong."""

import json
from collections.abc import Collection
from typing import Any

import msgspec

_QUOTED = 120


class InvalidRequest(ValueError):
    """A request that cannot be run. `param` names the field to change."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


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


def json_text(param: str, value: object) -> str:
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
        text.encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequest(f"{param} is not JSON: {error}", param) from None
    return text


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
