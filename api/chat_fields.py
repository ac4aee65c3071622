"""The fields of a chat completion that make up its prompt."""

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


class _Fields(msgspec.Struct):
    messages: list[Json]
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
        fields.messages,
        tools=fields.tools,
        tool_choice=fields.tool_choice,
        parallel_tool_calls=fields.parallel_tool_calls,
        chat_template_kwargs=template_kwargs(fields.reasoning_effort, fields.chat_template_kwargs),
        continue_final_message=fields.continue_final_message,
    )


def template_kwargs(effort: str | None, given: Json) -> Json:
    """Only the template can act on an effort, and most know just on and off."""
    if effort is None:
        return given
    return {"reasoning_effort": effort, "enable_thinking": effort != "none"} | given
