"""`/tokenize`, `/detokenize` and `/tokenizer_info`, in vLLM's shapes."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Executor
from functools import partial

import msgspec
from aiohttp import web

from headrace import InvalidRequest, Tokenizer
from headrace.api.bodies import read_body
from headrace.api.chat_fields import parse_chat
from headrace.api.errors import ApiError
from headrace.api.logprobs import spelled
from headrace.api.served_model import ServedModel
from headrace.api.wire import Json, convert, json_response
from headrace.checks import check_token_ids

MAX_BODY_BYTES = 8 * 2**20
"""Tokenizing cannot be interrupted, and this much takes seconds."""


class _Tokenize(msgspec.Struct):
    model: str | None = None
    prompt: str | None = None
    add_special_tokens: bool = True
    return_token_strs: bool = False


class _Detokenize(msgspec.Struct):
    tokens: list[int]
    model: str | None = None
    skip_special_tokens: bool = False


def tokenizer_routes(served: ServedModel, workers: Executor) -> list[web.RouteDef]:
    """An executor, because its bound also holds for work whose client has left."""
    return [
        web.post("/tokenize", partial(_answer, served, workers, partial(_tokenize, served))),
        web.post("/detokenize", partial(_answer, served, workers, partial(_detokenize, served))),
        web.get("/tokenizer_info", partial(_info, served)),
    ]


async def _answer(
    served: ServedModel, workers: Executor, work: Callable[[Json], Json], request: web.Request
) -> web.Response:
    body = await read_body(request, served.limits, MAX_BODY_BYTES)
    loop = asyncio.get_running_loop()
    return json_response(await loop.run_in_executor(workers, work, body))


def _tokenize(served: ServedModel, body: Json) -> Json:
    fields = convert(body, _Tokenize)
    served.check_name(fields.model)
    tokenizer = _tokenizer(served)
    if ("messages" in body) == ("prompt" in body):
        raise InvalidRequest("give either prompt or messages", "prompt")
    if fields.prompt is None:
        token_ids = tokenizer.encode_chat(parse_chat(body))
    else:
        token_ids = tokenizer.encode(fields.prompt, fields.add_special_tokens)
    labels = None
    if fields.return_token_strs:
        labels = [spelled(tokenizer.token_bytes(token_id)) for token_id in token_ids]
    return {
        "count": len(token_ids),
        "max_model_len": served.context_length,
        "tokens": token_ids,
        "token_strs": labels,
    }


def _detokenize(served: ServedModel, body: Json) -> Json:
    fields = convert(body, _Detokenize)
    served.check_name(fields.model)
    tokenizer = _tokenizer(served)
    check_token_ids("tokens", fields.tokens, tokenizer.size)
    return {"prompt": tokenizer.decode(fields.tokens, fields.skip_special_tokens)}


async def _info(served: ServedModel, _: web.Request) -> web.Response:
    return json_response(_tokenizer(served).info())


def _tokenizer(served: ServedModel) -> Tokenizer:
    if served.tokenizer is None:
        raise ApiError(404, "this model was loaded without a tokenizer", code="no_tokenizer")
    return served.tokenizer
