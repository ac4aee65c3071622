"""Conversations from a JSON Lines file."""

import io
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from headrace.load_tests.exchange import BenchError, UserTurn, UserTurns

_Text = Annotated[str, Meta(min_length=1)]
_Limit = Annotated[int, Meta(ge=1)]


class _Line(msgspec.Struct):
    prompt: _Text | Annotated[list[int], Meta(min_length=1)] | None = None
    turns: Annotated[list[_Text], Meta(min_length=1)] | None = None
    messages: list[dict[str, Any]] | None = None
    max_tokens: _Limit | None = None
    max_completion_tokens: _Limit | None = None
    max_output_tokens: _Limit | None = None
    output_tokens: _Limit | None = None


def read_prompts(
    path: Path, api: str, output_tokens: int, fields: Mapping[str, Any]
) -> list[UserTurns]:
    """`output_tokens` is for the lines that set no limit of their own."""
    try:
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise BenchError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        number = data.count(b"\n", 0, error.start) + 1
        raise BenchError(f"{path}, line {number}: save the file as UTF-8") from None
    conversations = []
    # Not splitlines, which also cuts at characters that a JSON string may hold.
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        if line.strip():
            try:
                conversations.append(_conversation(_parse(line), api, output_tokens, fields))
            except (ValueError, RecursionError) as error:
                raise BenchError(f"{path}, line {number}: {error}") from None
    if not conversations:
        raise BenchError(f"{path} holds no prompts")
    return conversations


def _parse(line: str) -> _Line:
    if line.lstrip().startswith("["):
        raise ValueError("this is a JSON array: put each of its prompts on a line of its own")
    try:
        value = json.loads(line.rstrip(), strict=False)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"{error.msg} at column {error.colno}: each line must be one whole JSON value, "
            'such as {"prompt": "Hello"}'
        ) from None
    match value:
        case str():
            value = {"prompt": value}
        case {"body": dict(body)}:  # A line of OpenAI's batch format.
            value = body
    # Not strict, since spreadsheets and data frames write 64 as "64" or 64.0.
    return msgspec.convert(value, _Line, strict=False)


def _conversation(
    line: _Line, api: str, output_tokens: int, fields: Mapping[str, Any]
) -> UserTurns:
    own = line.max_tokens or line.max_completion_tokens or line.max_output_tokens
    limit = own or line.output_tokens or output_tokens
    # Chat data sets often repeat the first message as `prompt`, so that comes last.
    if line.messages is not None:
        if api == "completions":
            raise ValueError("messages need --api chat or --api websocket")
        return [UserTurn("", limit, fields, _without_answer(line.messages))]
    if line.turns is not None:
        return [UserTurn(text, limit, fields) for text in line.turns]
    if line.prompt is None:
        raise ValueError('it has no "prompt", "turns" or "messages"')
    if api == "chat" and not isinstance(line.prompt, str):
        raise ValueError("token ids need --api completions or --api websocket")
    return [UserTurn(line.prompt, limit, fields)]


def _without_answer(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """A logged conversation ends with the reply, which is the part to generate."""
    if not all("role" in message for message in messages):
        raise ValueError('each message needs a "role"')
    while messages and messages[-1]["role"] == "assistant":
        messages = messages[:-1]
    if not messages:
        raise ValueError("messages holds nothing to answer")
    return messages
