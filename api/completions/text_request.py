"""A request to continue text, translated for the engine."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from headrace import InvalidRequest
from headrace.api.completions.request import CommonFields, CompletionRequest
from headrace.api.sampling import sampling_params, sampling_wire_names
from headrace.api.wire import Json, Unsupported, convert, refuse_unsupported
from headrace.checks import checked

_UNSUPPORTED: Unsupported = {"suffix": [""], "tools": [[]], "add_special_tokens": [True]}


class _Fields(CommonFields):
    prompt: str | list[Any]
    echo: bool = False


@dataclass(frozen=True, slots=True)
class TextRequest(CompletionRequest):
    prompts: Sequence[str | list[int]]
    echo: bool
    prompt_logprobs: int | None
    """As the client set it. `params` may ask for more, to serve `echo`."""


def parse_text_request(body: Json, max_choices: int) -> TextRequest:
    fields = convert(body, _Fields)
    refuse_unsupported(body, _UNSUPPORTED)
    asked = params = sampling_params(body)
    if fields.echo and asked.logprobs is not None:
        params = replace(asked, prompt_logprobs=max(asked.logprobs, asked.prompt_logprobs or 0))
    prompts = _as_batch(fields.prompt)
    if len(prompts) * params.n > max_choices:
        raise InvalidRequest(
            f"prompt holds {len(prompts)} prompts and n is {params.n}, "
            f"but the limit is {max_choices} choices in all",
            "prompt",
        )
    wire_names = sampling_wire_names(body)
    return TextRequest(fields, prompts, params, wire_names, fields.echo, asked.prompt_logprobs)


def _as_batch(prompt: str | list[Any]) -> list[str] | list[list[int]]:
    is_batch = isinstance(prompt, list) and bool(prompt) and isinstance(prompt[0], str | list)
    batch = prompt if is_batch else [prompt]
    kind = list[str] if isinstance(batch[0], str) else list[list[int]]
    prompts: list[str] | list[list[int]] = checked("prompt", batch, kind)
    return prompts
