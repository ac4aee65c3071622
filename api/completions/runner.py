"""Runs a request to either completion route and sends its reply, whole or streamed."""

import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, suppress
from functools import partial
from typing import Any, Protocol

import anyio
from aiohttp import web

from headrace import Delta, Stream
from headrace.api.completions.request import CompletionRequest
from headrace.api.errors import report, under_wire_names
from headrace.api.served_model import ServedModel
from headrace.api.sse import EventStream
from headrace.api.tasks import start_task
from headrace.api.wire import Json, json_response


class ChoicePiece(Protocol):
    """What one chunk says about one choice."""

    index: int


class Renderer(Protocol):
    """How a route words its output. A whole reply is the streamed pieces, joined."""

    whole_object: str
    chunk_object: str

    def render(self, index: int, delta: Delta) -> Sequence[ChoicePiece]: ...

    def joined(self, pieces: list[Any]) -> object: ...

    def about_prompt(self) -> Json:
        """Fields beside `choices`, for the whole reply or the first chunk."""


async def complete(
    served: ServedModel,
    http_request: web.Request,
    completion_id: str,
    request: CompletionRequest,
    make_renderer: Callable[[Sequence[Stream]], Renderer],
) -> web.StreamResponse:
    served.check_name(request.fields.model)
    start = partial(served.stream, params=request.params, request_id=completion_id)
    async with AsyncExitStack() as stack:
        # Every prompt is accepted before the status line is sent.
        with under_wire_names(request.wire_names):
            streams = [await stack.enter_async_context(start(each)) for each in request.prompts]
        header = {"id": completion_id, "created": int(time.time()), "model": served.name}
        completion = _Completion(header, request, streams, make_renderer(streams))
        if request.fields.stream:
            return await completion.reply_streamed(http_request)
        return await completion.reply_whole()


class _Completion:
    """The engine streams of one request, one for each prompt."""

    def __init__(
        self, header: Json, request: CompletionRequest, streams: list[Stream], renderer: Renderer
    ) -> None:
        self._header = header
        self._request = request
        self._streams = streams
        self._renderer = renderer

    async def reply_whole(self) -> web.Response:
        pieces: defaultdict[int, list[ChoicePiece]] = defaultdict(list)

        async def keep(piece: ChoicePiece, _: Stream) -> None:
            pieces[piece.index].append(piece)

        await self._run(keep)
        return json_response(
            {
                **self._header,
                "object": self._renderer.whole_object,
                "choices": [self._renderer.joined(pieces[index]) for index in sorted(pieces)],
                "usage": _usage(self._streams),
                **self._renderer.about_prompt(),
            }
        )

    async def reply_streamed(self, http_request: web.Request) -> EventStream:
        events = EventStream()
        header = {**self._header, "object": self._renderer.chunk_object}
        options = self._request.fields.stream_options
        is_first = True

        async def send(piece: ChoicePiece, stream: Stream) -> None:
            nonlocal is_first
            chunk = {**header, "choices": [piece]}
            if is_first:
                is_first = False
                chunk |= self._renderer.about_prompt()
            if options.continuous_usage_stats:
                chunk["usage"] = _usage([stream])
            await events.send(chunk)

        # A write may notice a disconnect just before aiohttp cancels the handler.
        with suppress(ConnectionError):
            await events.prepare(http_request)
            try:
                await self._run(send)
            except ConnectionError:
                raise
            except Exception as failure:
                await events.send({"error": report(failure).to_json()})
            else:
                if options.include_usage:
                    await events.send({**header, "choices": [], "usage": _usage(self._streams)})
            await events.send_done()
        return events

    async def _run(self, deliver: Callable[[ChoicePiece, Stream], Awaitable[None]]) -> None:
        """Deliver the pieces of all choices as they come. The first failure ends them all."""
        failures: list[Exception] = []

        async def follow(stream: Stream, first_index: int) -> None:
            try:
                async for delta in stream:
                    for piece in self._renderer.render(first_index + delta.index, delta):
                        await deliver(piece, stream)
            except Exception as failure:
                failures.append(failure)
                tasks.cancel_scope.cancel()

        try:
            async with anyio.create_task_group() as tasks:
                for position, stream in enumerate(self._streams):
                    start_task(tasks, follow, stream, position * self._request.params.n)
            if failures:
                raise failures[0]
        finally:
            failures.clear()  # Their tracebacks hold this list.


def _usage(streams: list[Stream]) -> Json:
    usages = [stream.usage for stream in streams]
    return {
        "prompt_tokens": sum(usage.prompt_tokens for usage in usages),
        "completion_tokens": sum(usage.completion_tokens for usage in usages),
        "total_tokens": sum(usage.total_tokens for usage in usages),
        "prompt_tokens_details": {"cached_tokens": sum(usage.cached_tokens for usage in usages)},
        "completion_tokens_details": {
            "reasoning_tokens": sum(usage.reasoning_tokens for usage in usages)
        },
    }
