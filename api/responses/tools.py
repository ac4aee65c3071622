"""`tools` and `tool_choice`, from this API's flat shapes to those of a chat."""

from typing import Literal, NamedTuple

import msgspec

from headrace import InvalidRequest
from headrace.api.errors import ApiError
from headrace.api.wire import Json, convert


class Tools(NamedTuple):
    for_chat: list[Json]
    choice: str | Json
    repeated: list[Json]
    """As a `Response` lists them."""


class _Function(msgspec.Struct, omit_defaults=True):
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class _Named(msgspec.Struct, tag="function"):
    name: str


class _Allowed(msgspec.Struct, tag="allowed_tools"):
    mode: Literal["auto", "required"]
    tools: list[_Named]


class _Fields(msgspec.Struct):
    tools: list[_Function]
    tool_choice: str | _Named | _Allowed


def read_tools(tools: list[Json], tool_choice: str | Json) -> Tools:
    for index, tool in enumerate(tools):
        if (kind := tool.get("type")) != "function":
            message = f"tools[{index}] has the type {kind!r:.64}, and only function is supported"
            raise ApiError(400, message, param="tools", code="unsupported_parameter")
    fields = convert({"tools": tools, "tool_choice": tool_choice}, _Fields)
    functions: list[Json] = [msgspec.to_builtins(function) for function in fields.tools]
    repeated = [{"type": "function", "parameters": None, "strict": None} | f for f in functions]
    match fields.tool_choice:
        case _Named(name):
            tool_choice = {"type": "function", "function": {"name": name}}
        case _Allowed(tool_choice, allowed):
            names = {tool.name for tool in allowed}
            if not names <= {function["name"] for function in functions}:
                raise InvalidRequest("tool_choice allows a function not in tools", "tool_choice")
            functions = [function for function in functions if function["name"] in names]
    return Tools([{"type": "function", "function": f} for f in functions], tool_choice, repeated)
