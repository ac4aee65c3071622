"""Checks a request against the loaded model, so that nothing it holds can fail later."""

import itertools
import sys
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from msgspec import Meta

from headrace.chat.prompt import Chat, Messages
from headrace.choice import Choice
from headrace.loading import LoadedModel
from headrace.sampler.grammar import Grammar, source_of
from headrace.sampler.params import SamplingParams
from headrace.sampler.rows import NO_LOGPROBS
from headrace.sampler.settings import settings_for_choices
from headrace.sampler.validation import InvalidRequest, check_token_ids, checked
from headrace.sequence import TokenSequence

Prompt = str | Sequence[int] | Messages | Chat

MAX_CHARACTERS_PER_TOKEN = 128
"""Only a vocabulary's few longest tokens come near this. Prose averages about four."""

_keys = itertools.count()


def admit(
    model: LoadedModel, prompt: Prompt, params: SamplingParams, window: int | None = None
) -> tuple[list[int], list[Choice]]:
    """The prompt's token ids and the request's choices. Safe to call from any thread."""
    if not isinstance(params, SamplingParams):
        raise InvalidRequest(f"params is a {type(params).__name__}, not SamplingParams", "params")
    if params.stop and not model.tokenizer:
        raise InvalidRequest("stop strings need a tokenizer, and none is loaded", "stop")
    param, token_ids = _tokenize(model, prompt)
    if not token_ids:
        raise InvalidRequest(f"{param} is empty", param)
    check_token_ids(param, token_ids, model.vocab_size)
    max_tokens = _output_limit(model, param, len(token_ids), params)
    all_settings = settings_for_choices(
        params, model.defaults, model.eos_token_ids, model.vocab_size
    )
    grammar = _grammar(model, params)
    allowance = checked("window", window, Annotated[int, Meta(ge=1)] | None) or sys.maxsize
    choices, is_reply = [], param == "messages"
    for index, settings in enumerate(all_settings):
        sequence = TokenSequence(
            next(_keys),
            token_ids.copy(),
            max_tokens,
            settings,
            params.min_tokens,
            NO_LOGPROBS if params.logprobs is None else params.logprobs,
            NO_LOGPROBS if params.prompt_logprobs is None else params.prompt_logprobs,
            params.cache_salt,
            grammar.copy() if grammar else None,
            allowance,
        )
        choices.append(Choice(index, sequence, params, model.tokenizer, is_reply=is_reply))
    return token_ids, choices


def _grammar(model: LoadedModel, params: SamplingParams) -> Grammar | None:
    param, source = params.format_field, source_of(params)
    if not param or not source:
        return None
    if not model.grammars:
        raise InvalidRequest(f"{param} needs a tokenizer, and none is loaded", param)
    return model.grammars.compile(param, source)


def _tokenize(model: LoadedModel, prompt: Any) -> tuple[str, list[int]]:
    """The name that errors give the prompt, and its ids."""
    if isinstance(prompt, Chat):
        prompt = prompt.messages
    is_chat = isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping)
    if not is_chat and not isinstance(prompt, str):
        return "prompt", checked("prompt", prompt, list[int])
    param = "messages" if is_chat else "prompt"
    if not model.tokenizer:
        raise InvalidRequest(f"{param} must be token ids, as no tokenizer is loaded", param)
    # Tokenizing cannot be interrupted, and megabytes of text take seconds.
    length = _characters(prompt)
    if length > (limit := model.context_length * MAX_CHARACTERS_PER_TOKEN):
        raise InvalidRequest(
            f"{param} is {length} characters long, and no more than {limit} "
            f"are read for {model.context}",
            param,
        )
    return param, (model.tokenizer.encode_chat if is_chat else model.tokenizer.encode)(prompt)


def _characters(prompt: str | Sequence[object]) -> int:
    """Messages are not checked yet, so whatever is not text counts for nothing."""
    if isinstance(prompt, str):
        return len(prompt)
    texts = []
    for message in prompt:
        content = message.get("content") if isinstance(message, Mapping) else None
        if isinstance(content, list | tuple):
            texts += [part.get("text") for part in content if isinstance(part, Mapping)]
        else:
            texts.append(content)
    return sum(len(text) for text in texts if isinstance(text, str))


def _output_limit(
    model: LoadedModel, param: str, prompt_length: int, params: SamplingParams
) -> int:
    room = model.context_length - prompt_length
    if room < (params.max_tokens != 0):
        raise InvalidRequest(
            f"{param} is {prompt_length} tokens long, which leaves no room in {model.context}",
            param,
        )
    for name, wanted in (("max_tokens", params.max_tokens), ("min_tokens", params.min_tokens)):
        if wanted is not None and wanted > room:
            raise InvalidRequest(
                f"{name} is {wanted} but the limit is {room}: "
                f"the prompt takes {prompt_length} of {model.context}",
                name,
            )
    if params.max_tokens is not None:
        return params.max_tokens
    return min(room, max(model.defaults.max_tokens or room, params.min_tokens))
