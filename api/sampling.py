"""The sampling fields that all routes share."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

import msgspec

from headrace import InvalidRequest, SamplingParams
from headrace.api.errors import under_wire_names
from headrace.api.formats import FORMAT_FIELDS, format_fields, requested_format
from headrace.api.wire import Json, Unsupported, refuse_unsupported

__all__ = ["format_fields", "sampling_params", "sampling_wire_names"]

_WIRE_NAMES = {"logprobs_as_token_ids": "return_tokens_as_token_ids"}

# Other servers honour these, so ignoring one would quietly give a different answer.
_UNSUPPORTED: Unsupported = {
    "allowed_token_ids": [],
    "bad_words": [[]],
    "logits_processors": [[]],
    "use_beam_search": [False],
    "typical_p": [1],
    "include_stop_str_in_output": [False],
    "truncate_prompt_tokens": [],
    "prompt_embeds": [],
    "max_completion_tokens": [],
}


def sampling_params(body: Json, wire_names: Mapping[str, str] | None = None) -> SamplingParams:
    """Each field of `SamplingParams` has its own name on the wire, unless `wire_names` differs.

    Values go through as they came, because `SamplingParams` is the one validator.
    """
    output_format, format_names = requested_format(body)
    wire_names = {**_WIRE_NAMES, **(wire_names or {}), **format_names}
    renamed = wire_names.values()
    refuse_unsupported(body, {key: _UNSUPPORTED[key] for key in _UNSUPPORTED if key not in renamed})
    values = {
        field.name: body[wire_name]
        for field in fields(SamplingParams)
        if field.name not in FORMAT_FIELDS
        and (wire_name := wire_names.get(field.name, field.name)) in body
    }
    if "logit_bias" in values:
        values["logit_bias"] = _with_integer_keys(values["logit_bias"])
    with under_wire_names(wire_names):
        return SamplingParams(**values, **output_format)


def sampling_wire_names(body: Json) -> dict[str, str]:
    """For `under_wire_names` around the engine, which is where a grammar is refused."""
    return _WIRE_NAMES | requested_format(body)[1]


def _with_integer_keys(logit_bias: object) -> dict[int, Any]:
    try:
        return msgspec.convert(logit_bias, dict[int, Any], str_keys=True)
    except msgspec.ValidationError as error:
        message = f"logit_bias must map token ids to numbers: {error}"
        raise InvalidRequest(message, "logit_bias") from None
