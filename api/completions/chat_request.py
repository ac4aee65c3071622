"""A request for a chat completion, translated for the engine."""

from dataclasses import replace

from headrace import InvalidRequest
from headrace.api.chat_fields import parse_chat
from headrace.api.completions.request import CommonFields, CompletionRequest
from headrace.api.sampling import sampling_params, sampling_wire_names
from headrace.api.wire import Json, Unsupported, convert, refuse_unsupported

_UNSUPPORTED: Unsupported = {
    "modalities": [["text"]],
    "audio": [],
    "web_search_options": [],
    "moderation": [],
    "echo": [False],
}


class _Fields(CommonFields):
    logprobs: bool = False


def parse_chat_request(body: Json) -> CompletionRequest:
    fields = convert(body, _Fields)
    refuse_unsupported(body, _UNSUPPORTED)
    chat = parse_chat(body)
    wire_names = {"logprobs": "top_logprobs"}
    if "max_completion_tokens" in body:
        wire_names["max_tokens"] = "max_completion_tokens"
    params = sampling_params(body, wire_names)
    if params.logprobs and not fields.logprobs:
        raise InvalidRequest("top_logprobs needs logprobs to be true", "top_logprobs")
    params = replace(params, logprobs=(params.logprobs or 0) if fields.logprobs else None)
    return CompletionRequest(fields, [chat], params, wire_names | sampling_wire_names(body))
