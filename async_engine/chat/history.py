"""Earlier calls and their results, rewritten into what a template can take."""

import hashlib
import json
import re
from collections import OrderedDict
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from headrace.chat.conversation import Message, Tool
from headrace.chat.formats import HERMES, CallFormat
from headrace.checks import json_copy

_INSTRUCTIONS = """\
You can call these tools:
<tools>
{tools}
</tools>

To call one, write:
<tool_call>
{{"name": <its name>, "arguments": <a JSON object>}}
</tool_call>
The result then arrives between <tool_response> tags."""
# Without this, a small model only repeats the result, tags and all.
_AFTER_RESULTS = "Now answer my question in your own words, using this result."


def for_native_tools(messages: list[Message], call_format: CallFormat) -> list[Message]:
    if call_format.one_call_a_turn:
        messages = list(_one_call_a_turn(messages))
    id_of = _short_id if call_format.short_ids else str
    rewritten = [dict(message) for message in messages]
    for message in rewritten:
        if message["role"] == "tool":
            message["tool_call_id"] = id_of(message.get("tool_call_id", ""))
        if "tool_calls" in message:
            message["tool_calls"] = [
                call | {"id": id_of(call["id"]), "function": _parsed(call["function"])}
                for call in message["tool_calls"]
            ]
    return rewritten


def _parsed(function: dict[str, str]) -> dict[str, Any]:
    """Templates write arguments with `tojson`, which would quote a string."""
    try:
        return function | {"arguments": json_copy("messages", json.loads(function["arguments"]))}
    except (ValueError, RecursionError):  # A call that was cut short is history too.
        return function


def _short_id(call_id: str) -> str:
    if re.fullmatch("[A-Za-z0-9]{9}", call_id):
        return call_id
    return hashlib.sha256(call_id.encode()).hexdigest()[:9]


def _one_call_a_turn(messages: list[Message]) -> Iterator[Message]:
    """Each call goes just before its result, for such a template shows no ids."""
    # A plain dict finds its first key only by passing over all that were removed.
    unanswered: OrderedDict[object, Message] = OrderedDict()
    for message in messages:
        if message["role"] != "tool":
            yield from unanswered.values()
            unanswered.clear()
        elif unanswered:
            call_id = message.get("tool_call_id")
            yield unanswered.pop(call_id if call_id in unanswered else next(iter(unanswered)))
        for index, call in enumerate(message.get("tool_calls", ())):
            key = index if call["id"] in unanswered or not call["id"] else call["id"]
            first = {} if index else message
            unanswered[key] = {"role": "assistant", "content": "", **first, "tool_calls": [call]}
        if "tool_calls" not in message:
            yield message
    yield from unanswered.values()


def as_plain_text(messages: list[Message], tools: list[Tool], has_system: bool) -> list[Message]:
    """For a template that knows no tools: all of it goes into `content`, in the Hermes form."""
    plain: list[Message] = []
    for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:
            results = (f"<tool_response>\n{each['content']}\n</tool_response>" for each in run)
            plain.append({"role": "user", "content": "\n".join([*results, _AFTER_RESULTS])})
        else:
            plain += map(_with_calls_as_text, run)
    if not tools:
        return plain
    listed = "\n".join(json.dumps(tool.for_template(), ensure_ascii=False) for tool in tools)
    instructions, first = _INSTRUCTIONS.format(tools=listed), plain[0]
    if first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{instructions}"}, *plain[1:]]
    if has_system:
        return [{"role": "system", "content": instructions}, *plain]
    return [first | {"content": f"{instructions}\n\n{first['content']}"}, *plain[1:]]


def _with_calls_as_text(message: Message) -> Message:
    message = dict(message)
    pieces = [message["content"]]
    for call in message.pop("tool_calls", ()):
        name, arguments = json.dumps(call["function"]["name"]), call["function"]["arguments"]
        written = f'{{"name": {name}, "arguments": {arguments}}}'
        pieces.append(f"{HERMES.opener}\n{written}\n{HERMES.closer}")
    return message | {"content": "\n".join(filter(None, pieces))}
