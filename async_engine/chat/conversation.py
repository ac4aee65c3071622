"""Checks a `Chat`, and brings it into the one shape that the rest of the package reads."""

import json
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from headrace.chat.prompt import Chat, Messages
from headrace.checks import checked, json_copy
from headrace.errors import InvalidRequest

Message = dict[str, Any]

NAME_CHARACTERS = r"[A-Za-z0-9_.:/-]"
"""Of a tool's name. None needs an escape in JSON, or opens a tag."""
MAX_NAME_LENGTH = 128


class Tool(Struct, frozen=True):
    name: Annotated[str, Meta(pattern=rf"^{NAME_CHARACTERS}+\Z", max_length=MAX_NAME_LENGTH)]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    @property
    def schema(self) -> dict[str, Any]:
        return self.parameters or {"type": "object", "properties": {}}

    def for_template(self) -> dict[str, Any]:
        described = {"name": self.name, "description": self.description or ""}
        return {"type": "function", "function": described | {"parameters": self.schema}}


class _Function(Struct):
    function: Tool
    type: Literal["function"] = "function"


class _Called(Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class _Call(Struct):
    function: _Called
    id: str | None = None
    type: Literal["function"] | None = None

    def for_template(self) -> dict[str, Any]:
        arguments = self.function.arguments or {}
        text = (
            arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        )
        function = {"name": self.function.name, "arguments": text}
        return {"id": self.id or "", "type": "function", "function": function}


class _TextPart(Struct):
    type: Literal["text"]
    text: str


class _Message(Struct):
    """Other fields are passed over, since clients send a reply back with all that came with it."""

    role: Annotated[str, Meta(min_length=1)]
    content: str | list[_TextPart] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None
    # To pass over these two would change the answer.
    function_call: None = None
    audio: None = None

    def __post_init__(self) -> None:
        if self.role != "assistant" and self.content is None:
            raise ValueError("only the assistant's message can do without `content`")
        if self.role != "assistant" and self.tool_calls:
            raise ValueError("only the assistant's message can hold `tool_calls`")

    def for_template(self) -> Message:
        """Templates test for a field's presence, so those not in use are left out."""
        content = self.content or ""
        optional = {
            "name": self.name,
            "reasoning_content": self.reasoning_content or self.reasoning,
            "tool_calls": [call.for_template() for call in self.tool_calls or ()],
            "tool_call_id": self.tool_call_id,
        }
        return {
            "role": "system" if self.role == "developer" else self.role,
            "content": content if isinstance(content, str) else "".join(p.text for p in content),
            **{key: value for key, value in optional.items() if value},
        }


@dataclass(frozen=True, slots=True)
class Conversation:
    messages: list[Message]
    tools: list[Tool]
    """Those that the model is told of."""
    callable_tools: list[Tool]
    must_call: bool
    many_calls: bool
    variables: dict[str, Any]
    continued: bool
    truncate: bool
    earlier_token_ids: list[int]


def conversation_of(chat: Chat | Messages) -> Conversation:
    if not isinstance(chat, Chat):
        chat = Chat(chat)

    def field(name: str, kind: Any) -> Any:
        return checked(name, json_copy(name, getattr(chat, name)), kind)

    given = field("messages", Annotated[list[_Message], Meta(min_length=1)])
    messages = [message.for_template() for message in given]
    tools = [entry.function for entry in field("tools", list[_Function] | None) or ()]
    if len({tool.name for tool in tools}) < len(tools):
        raise InvalidRequest("tools holds the same name twice", "tools")
    choice = field("tool_choice", Literal["auto", "none", "required"] | _Function)
    is_named = isinstance(choice, _Function)
    must_call = is_named or choice == "required"
    if choice == "none":
        tools = []
    callable_tools = [tool for tool in tools if not is_named or tool.name == choice.function.name]
    if must_call and not callable_tools:
        wanted = f"a call of {choice.function.name}" if is_named else "a call"
        raise InvalidRequest(
            f"tool_choice demands {wanted}, but tools holds no such tool", "tool_choice"
        )
    continued = field("continue_final_message", bool)
    if continued and (messages[-1]["role"] != "assistant" or "tool_calls" in messages[-1]):
        raise InvalidRequest(
            "continue_final_message needs a last message from the assistant, without tool calls",
            "continue_final_message",
        )
    return Conversation(
        messages,
        tools,
        callable_tools,
        must_call,
        field("parallel_tool_calls", bool) and not is_named,
        field("chat_template_kwargs", dict[str, Any] | None) or {},
        continued,
        field("truncate", bool),
        checked("earlier_token_ids", chat.earlier_token_ids, list[int]),
    )
