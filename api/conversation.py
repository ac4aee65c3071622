"""The fields of a chat completion that make up its prompt."""

from typing import Any

import msgspec

from headrace import Chat, InvalidRequest
from headrace.api.wire import Json, Unsupported, convert, refuse_unsupported

_UNSUPPORTED: Unsupported = {
    "functions": [[]],
    "function_call": ["none", "auto"],
    "chat_template": [],
    "documents": [[]],
    "add_special_tokens": [False],
}


# These structs drop the fields that SDKs and proxies add to a message, which mean nothing here.
class _Part(msgspec.Struct):
    type: str
    text: str | None = None

    def __post_init__(self) -> None:
        if self.type != "text":
            raise ValueError(f"{self.type[:40]} is not supported, as the model reads only text")


class _Function(msgspec.Struct):
    name: str
    arguments: str


class _ToolCall(msgspec.Struct, omit_defaults=True):
    function: _Function
    id: str | None = None
    type: str | None = None


class _Message(msgspec.Struct, omit_defaults=True):
    role: str
    content: str | list[_Part] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None
    reasoning: Any = None
    audio: Any = None
    function_call: Any = None

    def __post_init__(self) -> None:
        if self.audio is not None:
            raise ValueError("audio is not supported, as the model reads only text")
        if self.function_call is not None:
            raise ValueError("function_call is not supported: use tool_calls")
        # Newer releases of vLLM use this name.
        if self.reasoning_content is None and isinstance(self.reasoning, str):
            self.reasoning_content = self.reasoning
        self.reasoning = None


class _Fields(msgspec.Struct):
    messages: list[_Message]
    tools: list[Json] = []
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: Json = {}
    reasoning_effort: str | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None


def parse_chat(body: Json) -> Chat:
    """The engine checks the rest, and its names for these fields are the wire's."""
    fields = convert(body, _Fields)
    refuse_unsupported(body, _UNSUPPORTED)
    if fields.add_generation_prompt == fields.continue_final_message:
        raise InvalidRequest(
            "add_generation_prompt must be unset or the opposite of continue_final_message: "
            "a reply either starts a message or goes on with the last one",
            "add_generation_prompt",
        )
    return Chat(
        msgspec.to_builtins(fields.messages),
        tools=fields.tools,
        tool_choice=fields.tool_choice,
        parallel_tool_calls=fields.parallel_tool_calls,
        chat_template_kwargs=_effort_kwargs(fields.reasoning_effort) | fields.chat_template_kwargs,
        continue_final_message=fields.continue_final_message,
    )


def _effort_kwargs(effort: str | None) -> Json:
    """Only the template can act on an effort, and most know just on and off."""
    if effort is None:
        return {}
    return {"reasoning_effort": effort, "enable_thinking": effort != "none"}
