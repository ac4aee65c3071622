"""A request for a response, translated for the engine."""

from dataclasses import dataclass, replace
from typing import Literal

import msgspec

from headrace import InvalidRequest, SamplingParams
from headrace.api.errors import ApiError
from headrace.api.sampling import sampling_params
from headrace.api.wire import Json, Unsupported, convert, refuse_unsupported

WIRE_NAMES = {"max_tokens": "max_output_tokens", "logprobs": "top_logprobs", "messages": "input"}
"""What the engine's fields are called in this API."""

_UNSUPPORTED: Unsupported = {
    "tool_choice": ["auto", "none"],
    "text.format": [{"type": "text"}],
    "conversation": [],
    "context_management": [[]],
    "truncation": ["disabled"],
    "moderation": [],
    "background": [False],
    "generate": [True],
    "prompt_cache_options.prewarm": [False],
    "chat_template_kwargs": [{}],
    "keep_chars": [],
    "supersede": [],
    "window": [],
    # Fields of completions, which a response spells differently or has no place for.
    "max_tokens": [],
    "logprobs": [False],
    "prompt_logprobs": [],
    "n": [1],
}


class _TextPart(msgspec.Struct):
    type: Literal["input_text", "output_text", "text"]
    text: str


class _Message(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[_TextPart]
    type: Literal["message"] | None = None


class _Fields(msgspec.Struct):
    model: str | None = None
    input: str | list[_Message] | None = None
    prompt: str | list[int] | None = None
    instructions: str | None = None
    previous_response_id: str | None = None
    include: list[str] = []
    metadata: dict[str, str] = {}
    tool_choice: object = "auto"
    parallel_tool_calls: bool = True
    return_token_ids: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class ResponseRequest:
    model: str | None
    prompt: str | list[int] | list[Json]
    params: SamplingParams
    return_token_ids: bool
    settings: Json
    """The part of the request that every `Response` object repeats."""

    @property
    def wire_names(self) -> dict[str, str]:
        is_chat = bool(self.prompt) and isinstance(self.prompt[0], dict)
        return {**WIRE_NAMES, "prompt": "input"} if is_chat else WIRE_NAMES


def parse_response_request(body: Json) -> ResponseRequest:
    fields = convert(body, _Fields)
    refuse_unsupported(body, _UNSUPPORTED)
    if fields.previous_response_id is not None:
        # Some clients answer this code by sending the whole history, which works.
        message = "this server keeps no responses: send the whole conversation as input"
        raise ApiError(
            400, message, param="previous_response_id", code="previous_response_not_found"
        )
    params = sampling_params(body, WIRE_NAMES)
    # Clients send `top_logprobs: 0` to mean nothing, so it alone does not turn logprobs on.
    without_alternatives = 0 if "message.output_text.logprobs" in fields.include else None
    params = replace(params, logprobs=params.logprobs or without_alternatives)
    return ResponseRequest(
        model=fields.model,
        prompt=_prompt(fields),
        params=params,
        # Without text, the ids are the answer.
        return_token_ids=fields.return_token_ids or not params.detokenize,
        settings={
            "instructions": fields.instructions,
            "metadata": fields.metadata,
            "max_output_tokens": params.max_tokens,
            "temperature": params.temperature,
            "top_p": params.top_p,
            "top_logprobs": params.logprobs,
            "parallel_tool_calls": fields.parallel_tool_calls,
            "tool_choice": fields.tool_choice,
            "tools": [],
            "text": {"format": {"type": "text"}},
            "truncation": "disabled",
        },
    )


def _prompt(fields: _Fields) -> str | list[int] | list[Json]:
    if fields.prompt is not None:
        if fields.input is not None or fields.instructions:
            message = "prompt skips the chat template, so it cannot go with input or instructions"
            raise InvalidRequest(message, "prompt")
        return fields.prompt
    messages = [_Message("system", fields.instructions)] if fields.instructions else []
    if isinstance(fields.input, str):
        messages.append(_Message("user", fields.input))
    else:
        messages += fields.input or []
    if not messages:
        raise InvalidRequest("input is missing or empty: give text, messages or a prompt", "input")
    return [{"role": message.role, "content": _content(message)} for message in messages]


def _content(message: _Message) -> str | list[Json]:
    if isinstance(message.content, str):
        return message.content
    return [{"type": "text", "text": part.text} for part in message.content]
