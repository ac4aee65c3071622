"""A conversation as a flat list of items: read from `input`, and written as chat messages."""

import base64
from collections.abc import Callable, Iterable
from typing import Literal

import msgspec

from headrace import InvalidRequest
from headrace.api.errors import ApiError
from headrace.api.wire import Json

Kind = Literal["system", "developer", "user", "assistant", "reasoning", "call", "result"]

_OPAQUE_PREFIX = "headrace:"
_OF_REPLY = ("assistant", "reasoning", "call")
# More than a body can hold. But a short body can refer to one long item again and again.
_MAX_CHARACTERS = 1 << 26


class Item(msgspec.Struct, frozen=True, array_like=True):
    kind: Kind
    text: str
    """For a call, its arguments."""
    call_id: str = ""
    name: str = ""


class _Part(msgspec.Struct):
    type: str
    text: str | None = None
    refusal: str | None = None


class _Message(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[_Part]


class _Reasoning(msgspec.Struct):
    content: list[_Part] | None = None
    summary: list[_Part] | None = None
    encrypted_content: str | None = None


class _Call(msgspec.Struct):
    call_id: str
    name: str
    arguments: str


class _Result(msgspec.Struct):
    call_id: str
    output: str | list[_Part]


class _Reference(msgspec.Struct):
    id: str


_SHAPES: dict[str, type[msgspec.Struct]] = {
    "message": _Message,
    "reasoning": _Reasoning,
    "function_call": _Call,
    "function_call_output": _Result,
    "item_reference": _Reference,
}


def read_input(given: str | list[Json], look_up: Callable[[str], Item]) -> list[Item]:
    """`look_up` gives the output item that an id refers to."""
    if isinstance(given, str):
        return [Item("user", given)]
    items = [_read_item(f"input[{index}]", item, look_up) for index, item in enumerate(given)]
    if (characters := sum(len(item.text) for item in items)) > _MAX_CHARACTERS:
        size = f"{characters} characters long, and the limit is {_MAX_CHARACTERS}"
        raise InvalidRequest(f"input, with the items that it refers to, is {size}", "input")
    return items


def to_messages(items: Iterable[Item]) -> list[Json]:
    """Reasoning, text and calls that follow one another are one message of the assistant."""
    runs: list[list[Item]] = []
    called, previous = set(), None
    for item in items:
        if item.kind == "call":
            called.add(item.call_id)
        elif item.kind == "result" and item.call_id not in called:
            message = "input has a function_call_output whose call_id names no earlier call"
            raise InvalidRequest(message, "input")
        is_second_text = previous == item.kind == "assistant"
        if item.kind in _OF_REPLY and previous in _OF_REPLY and not is_second_text:
            runs[-1].append(item)
        else:
            runs.append([item])
        previous = item.kind
    return [_message(run) for run in runs]


def opaque(reasoning: str) -> str:
    """For `encrypted_content`, the only part of a reasoning item that some clients send back."""
    return _OPAQUE_PREFIX + base64.b64encode(reasoning.encode()).decode()


def _message(run: list[Item]) -> Json:
    first = run[0]
    if first.kind == "result":
        return {"role": "tool", "tool_call_id": first.call_id, "content": first.text}
    if first.kind not in _OF_REPLY:
        return {"role": first.kind, "content": first.text}
    text = "".join([item.text for item in run if item.kind == "assistant"])
    message: Json = {"role": "assistant", "content": text}
    if reasoning := "".join([item.text for item in run if item.kind == "reasoning"]):
        message["reasoning_content"] = reasoning
    for item in run:
        if item.kind == "call":
            function = {"name": item.name, "arguments": item.text}
            call = {"id": item.call_id, "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(call)
    return message


def _read_item(where: str, given: Json, look_up: Callable[[str], Item]) -> Item:
    is_reference = "id" in given and "role" not in given
    kind = str(given.get("type") or ("item_reference" if is_reference else "message"))
    if kind not in _SHAPES:
        raise _unsupported(where, kind, ", ".join(_SHAPES))
    try:
        item = msgspec.convert(given, _SHAPES[kind])
    except msgspec.ValidationError as error:
        raise InvalidRequest(f"{where} is invalid: {error}", "input") from None
    match item:
        case _Message():
            return Item(item.role, _text_of(where, item.content))
        case _Reasoning():
            text = _text_of(where, item.content or []) or _from_opaque(item.encrypted_content)
            return Item("reasoning", text or _text_of(where, item.summary or []))
        case _Call():
            return Item("call", item.arguments, item.call_id, item.name)
        case _Result():
            return Item("result", _text_of(where, item.output), item.call_id)
    return look_up(given["id"])


def _text_of(where: str, content: str | list[_Part]) -> str:
    if isinstance(content, str):
        return content
    texts = []
    for part in content:
        if part.type != "refusal" and not part.type.endswith("text"):
            raise _unsupported(f"a part of {where}", part.type, "text")
        if (text := part.refusal if part.type == "refusal" else part.text) is None:
            raise InvalidRequest(f"a part of {where} has no text", "input")
        texts.append(text)
    return "".join(texts)


def _from_opaque(content: str | None) -> str:
    """Another server's content cannot be read, and a conversation can do without it."""
    if not content or not content.startswith(_OPAQUE_PREFIX):
        return ""
    try:
        return base64.b64decode(content.removeprefix(_OPAQUE_PREFIX)).decode()
    except ValueError:
        return ""


def _unsupported(where: str, kind: str, supported: str) -> ApiError:
    message = f"{where} has the type {kind[:64]!r}, and this server takes only {supported}"
    return ApiError(400, message, param="input", code="unsupported_parameter")
