"""A completion request, translated for the engine."""

from dataclasses import dataclass, replace
from typing import Any

import msgspec

from headrace import InvalidRequest, SamplingParams
from headrace.api import limits
from headrace.api.sampling import sampling_params
from headrace.api.wire import Json, Unsupported, convert, refuse_unsupported
from headrace.sampler.validation import checked

_UNSUPPORTED: Unsupported = {"suffix": [""], "tools": [[]], "add_special_tokens": [True]}


class _StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class _Fields(msgspec.Struct):
    prompt: str | list[Any]
    model: str | None = None
    stream: bool = False
    stream_options: _StreamOptions = msgspec.field(default_factory=_StreamOptions)
    echo: bool = False
    best_of: int = 1
    return_token_ids: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class CompletionRequest:
    model: str | None
    prompts: list[str] | list[list[int]]
    params: SamplingParams
    stream: bool
    include_usage: bool
    echo: bool
    return_token_ids: bool
    prompt_logprobs: int | None
    """As the client set it. `params` may ask for more, to serve `echo`."""


def parse_completion_request(body: Json) -> CompletionRequest:
    fields = convert(body, _Fields)
    refuse_unsupported(body, _UNSUPPORTED)
    asked = params = sampling_params(body)
    if fields.best_of > params.n:
        raise InvalidRequest(f"best_of is {fields.best_of} but cannot exceed n", "best_of")
    if fields.echo and asked.logprobs is not None:
        params = replace(asked, prompt_logprobs=max(asked.logprobs, asked.prompt_logprobs or 0))
    prompts = _as_batch(fields.prompt)
    if len(prompts) * params.n > limits.MAX_COMPLETION_CHOICES:
        raise InvalidRequest(
            f"prompt holds {len(prompts)} prompts and n is {params.n}, "
            f"but the limit is {limits.MAX_COMPLETION_CHOICES} choices in all",
            "prompt",
        )
    return CompletionRequest(
        model=fields.model,
        prompts=prompts,
        params=params,
        stream=fields.stream,
        include_usage=bool(fields.stream_options.include_usage),
        echo=fields.echo,
        # Without text, the ids are the answer.
        return_token_ids=fields.return_token_ids or not params.detokenize,
        prompt_logprobs=asked.prompt_logprobs,
    )


def _as_batch(prompt: str | list[Any]) -> list[str] | list[list[int]]:
    is_batch = isinstance(prompt, list) and bool(prompt) and isinstance(prompt[0], str | list)
    batch = prompt if is_batch else [prompt]
    kind = list[str] if isinstance(batch[0], str) else list[list[int]]
    prompts: list[str] | list[list[int]] = checked("prompt", batch, kind)
    return prompts
