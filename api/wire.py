"""JSON in and out, with every refusal naming its field."""

import json
import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import msgspec
from aiohttp import web

from headrace import InvalidRequest
from headrace.api.errors import ApiError
from headrace.checks import json_text

Json = dict[str, Any]
Unsupported = Mapping[str, Sequence[object]]
"""Fields that cannot be honoured, by dotted path, each with the values that ask for nothing."""

T = TypeVar("T")

encode = msgspec.json.Encoder().encode
_decode_object = msgspec.json.Decoder(Json).decode
_NOT_JSON = object()
_MAX_LENIENT_BYTES = 2**20
"""The second reading is slow, and only serves to name a field."""


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(16)


def json_response(
    body: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> web.Response:
    return web.Response(
        body=encode(body), status=status, headers=headers, content_type="application/json"
    )


def parse_body(data: bytes | bytearray | str) -> Json:
    """The fields of a JSON object. A null field is left out, since it means unset."""
    try:
        body = _decode_object(data)
    except (ValueError, RecursionError) as error:
        try:
            body = _parse_leniently(data)
        except (ValueError, RecursionError):
            message = f"the request must be a JSON object: {error}"
            raise ApiError(400, message, code="invalid_json") from None
    return {name: value for name, value in body.items() if value is not None}


def convert(body: Json, kind: type[T]) -> T:
    """Check a parsed body against a struct. Fields that the struct lacks are ignored."""
    for name, value in body.items():
        if value is _NOT_JSON:
            raise InvalidRequest(f"{name} holds NaN, an infinity or a lone surrogate", name)
    try:
        return msgspec.convert(body, kind)
    except msgspec.ValidationError as error:
        # A path such as `$.input[0].role` is named up to its first index.
        found = re.search(r"`\$\.([\w.]+)\S*`$|^Object missing required field `(\w+)`$", str(error))
        param = found and (found[1] or found[2])
        raise InvalidRequest(f"{param} is invalid: {error}", param) from None


def refuse_unsupported(body: Json, unsupported: Unsupported) -> None:
    for path, harmless in unsupported.items():
        value: object = body
        for name in path.split("."):
            value = value.get(name) if isinstance(value, dict) else None
        if value is not None and value not in harmless:
            advice = " or ".join(["unset", *(encode(other).decode() for other in harmless)])
            message = f"{path} is not supported here: it must be {advice}"
            raise ApiError(400, message, param=path, code="unsupported_parameter")


def _parse_leniently(data: bytes | bytearray | str) -> Json:
    """Python clients write NaN and the like. Mark such fields, so `convert` can name them."""
    if len(data) > _MAX_LENIENT_BYTES:
        raise ValueError("too long to read again")
    # Decoded here, or `json` would take UTF-16, whose shape has not been checked.
    body = json.loads(data if isinstance(data, str) else data.decode("utf-8-sig", "surrogatepass"))
    if not isinstance(body, dict) or not _is_strict_json(list(body)):
        raise ValueError("not an object")
    return {name: value if _is_strict_json(value) else _NOT_JSON for name, value in body.items()}


def _is_strict_json(value: object) -> bool:
    try:
        json_text("the request", value)
    except InvalidRequest:
        return False
    return True
