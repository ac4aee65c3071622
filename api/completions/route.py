"""Runs a completion request and sends its reply, whole or streamed."""

import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from typing import TYPE_CHECKING

import anyio
from aiohttp import web

from headrace.api.completions.choices import Choice, ChoiceRenderer, joined
from headrace.api.completions.request import CompletionRequest, parse_completion_request
from headrace.api.errors import report
from headrace.api.served_model import ServedModel
from headrace.api.sse import EventStream
from headrace.api.wire import Json, json_response, new_id, parse_body

if TYPE_CHECKING:
    from headrace.stream import Stream

_Deliver = Callable[[Choice], Awaitable[None]]


async def create_completion(served: ServedModel, http_request: web.Request) -> web.StreamResponse:
    body = parse_body(await http_request.read())
    request = parse_completion_request(served.request_defaults | body)
    served.check_name(request.model)
    completion_id = new_id("cmpl-")
    async with AsyncExitStack() as stack:
        # Every prompt is accepted before the status line is sent.
        streams = [
            await stack.enter_async_context(served.stream(completion_id, prompt, request.params))
            for prompt in request.prompts
        ]
        completion = _Completion(completion_id, served, request, streams)
        if request.stream:
            return await _reply_streamed(completion, http_request)
        return await _reply_whole(completion)


class _Completion:
    """The engine streams of one request, one for each prompt."""

    def __init__(
        self,
        completion_id: str,
        served: ServedModel,
        request: CompletionRequest,
        streams: "list[Stream]",
    ) -> None:
        self.request = request
        self.header = {
            "id": completion_id,
            "object": "text_completion",
            "created": int(time.time()),
            "model": served.name,
        }
        self._tokenizer = served.engine.tokenizer
        self._streams = streams

    async def run(self, deliver: _Deliver) -> None:
        """Deliver the pieces of all choices as they come. The first failure ends them all."""
        try:
            async with anyio.create_task_group() as tasks:
                for position in range(len(self._streams)):
                    tasks.start_soon(self._run_prompt, position, deliver)
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    def usage(self) -> Json:
        usages = [stream.usage for stream in self._streams]
        return {
            "prompt_tokens": sum(usage.prompt_tokens for usage in usages),
            "completion_tokens": sum(usage.completion_tokens for usage in usages),
            "total_tokens": sum(usage.total_tokens for usage in usages),
            "prompt_tokens_details": {
                "cached_tokens": sum(usage.cached_tokens for usage in usages)
            },
        }

    async def _run_prompt(self, position: int, deliver: _Deliver) -> None:
        request, stream = self.request, self._streams[position]
        prompt, n = request.prompts[position], request.params.n
        renderers = [
            ChoiceRenderer(request, index, prompt, stream.prompt_token_ids, self._tokenizer)
            for index in range(position * n, (position + 1) * n)
        ]
        async for delta in stream:
            await deliver(renderers[delta.index].render(delta))


async def _reply_whole(completion: _Completion) -> web.Response:
    pieces: defaultdict[int, list[Choice]] = defaultdict(list)

    async def keep(piece: Choice) -> None:
        pieces[piece.index].append(piece)

    await completion.run(keep)
    choices = [joined(pieces[index]) for index in sorted(pieces)]
    return json_response({**completion.header, "choices": choices, "usage": completion.usage()})


async def _reply_streamed(completion: _Completion, http_request: web.Request) -> EventStream:
    events = EventStream()
    header = completion.header
    # A write may notice a disconnect just before aiohttp cancels the handler.
    with suppress(ConnectionError):
        await events.prepare(http_request)
        try:
            await completion.run(lambda piece: events.send({**header, "choices": [piece]}))
        except ConnectionError:
            raise
        except Exception as failure:
            await events.send({"error": report(failure).to_json()})
        else:
            if completion.request.include_usage:
                await events.send({**header, "choices": [], "usage": completion.usage()})
        await events.send_done()
    return events
