"""One response, from its request body to its last event, over any transport."""

from collections.abc import Callable, Iterator
from functools import partial

import anyio

from headrace import Stream, Usage
from headrace.api.errors import ApiError, report, under_wire_names
from headrace.api.responses.events import Send, events_of
from headrace.api.responses.history import History, Turn
from headrace.api.responses.items import read_input
from headrace.api.responses.request import ResponseRequest, parse_response_request
from headrace.api.responses.response import Response, Status
from headrace.api.responses.store import Scope, Store
from headrace.api.served_model import ServedModel
from headrace.api.tasks import start_task
from headrace.api.wire import Json, new_id
from headrace.interface import Order

_STATUSES: dict[str | None, Status] = {"stop": "completed", "length": "incomplete"}


class ResponseRun:
    def __init__(self, served: ServedModel, store: Store, scope: Scope, body: Json) -> None:
        self.id = new_id("resp_")
        self.is_background = body.get("background") is True
        self.has_ended = False
        self.failure: ApiError | None = None
        self.on_accepted: Callable[[Response], None] | None = None
        self._served = served
        self._store = store
        self._scope = scope
        self._body = body
        self._cancelled = False
        self._end_soon: Callable[[], None] | None = None
        self._waiting: anyio.CancelScope | None = None
        self._stream: Stream | None = None
        self._output_ids: list[int] = []
        self._finish_reason: str | None = None
        self._credit = self._lent_tokens = 0

    def cancel(self) -> None:
        """End the response as cancelled, whether or not it has begun."""
        self._cancelled = True
        if self._stream is not None:
            self._stream.abort()
        if end_soon := self._end_soon:
            self._end_soon = None
            end_soon()
        if self._waiting is not None:
            self._waiting.cancel()

    def credit(self, tokens: int) -> None:
        self._credit += tokens
        repaid = min(tokens, self._lent_tokens)
        self._lent_tokens -= repaid
        if self._stream is not None:
            self._stream.credit(tokens - repaid)

    async def generate(self, send: Send | None) -> Response:
        """Either raise before the first event, or send every event up to a terminal one.

        Generation pauses while `send` waits.
        """
        request = parse_response_request(self._served.request_defaults | self._body)
        self._served.check_name(request.fields.model)
        response = Response(self.id, self._served.name, request, self)
        events = events_of(response)
        parent = self._find_parent(request)
        if parent:
            with anyio.CancelScope() as self._waiting:
                if not self._cancelled:
                    await parent.ended()
        if parent and parent.status == "in_progress":
            self._open(request, response)
            response.end("cancelled", Usage(0, 0, 0))
            self._keep(response)
        else:
            await self._generate(request, parent, response, events, send)
        while send and (event := next(events, None)):
            await send(event)
        return response

    async def _generate(
        self,
        request: ResponseRequest,
        parent: Response | None,
        response: Response,
        events: Iterator[Json | None],
        send: Send | None,
    ) -> None:
        history = self._history(request, parent)
        prompt = request.chat(history) if request.prompt is None else request.prompt
        window = request.fields.window
        with under_wire_names(request.wire_names):
            order = Order([prompt], request.params, window, self._scope.client)
            async with self._served.start(order, self.id) as [stream]:
                self._stream = stream
                self._open(request, response)
                end = partial(self._end, request, history, stream, response)
                try:
                    async with anyio.create_task_group() as tasks:
                        self._end_soon = partial(
                            start_task, tasks, self._end_aborted, stream, response, end
                        )
                        if self._cancelled:
                            self.cancel()
                        try:
                            await self._relay(stream, response, events, send, window)
                        finally:
                            self._end_soon = None
                finally:
                    # Also on a disconnect: a client may come back and go on from what it heard.
                    end()

    async def _relay(
        self,
        stream: Stream,
        response: Response,
        events: Iterator[Json | None],
        send: Send | None,
        window: int | None = None,
    ) -> None:
        try:
            while send and (event := next(events, None)):
                await send(event)
            async for delta in stream:
                self._output_ids += delta.token_ids
                self._finish_reason = delta.finish_reason
                response.add(delta)
                is_stalled = window and len(self._output_ids) >= (
                    window + self._credit + self._lent_tokens
                )
                if is_stalled and not response.items:
                    # The client cannot give credit for tokens that no event has shown it yet.
                    stream.credit(1)
                    self._lent_tokens += 1
                while send and (event := next(events, None)):
                    await send(event)
        except Exception as failure:
            self.failure = self.failure or report(failure)

    async def _end_aborted(
        self, stream: Stream, response: Response, end: Callable[[], None]
    ) -> None:
        """The relay may be stuck on a client that has stopped reading, and a child cannot wait.

        Cancelling that write would not do: aiohttp shares one waiter among a socket's writers.
        """
        await self._relay(stream, response, iter(()), None)
        end()

    def _open(self, request: ResponseRequest, response: Response) -> None:
        self._store.open(response, None if request.fields.store else self._scope)
        if self.on_accepted:
            self.on_accepted(response)

    def _end(
        self, request: ResponseRequest, history: History, stream: Stream, response: Response
    ) -> None:
        if response.status != "in_progress":
            return
        if self.failure:
            response.end("failed", stream.usage, str(self.failure))
        else:
            status = _STATUSES.get(self._finish_reason, "cancelled")
            is_warm = status == "incomplete" and not request.generates
            response.end("completed" if is_warm else status, stream.usage)
        if request.prompt is None:
            has_text = request.params.detokenize or not self._output_ids
            output = response.output_as_input() if has_text else None
            response.turn = Turn(history, output, stream.prompt_token_ids, self._output_ids)
        self._keep(response)

    def _keep(self, response: Response) -> None:
        self.has_ended = True
        self._store.keep(response)

    def _find_parent(self, request: ResponseRequest) -> Response | None:
        if (parent_id := request.fields.previous_response_id) is None:
            return None
        if not (parent := self._store.find(parent_id, self._scope)):
            raise _no_parent("no response: it may have expired, or not have been stored")
        self._store.renew(parent_id)
        if request.fields.keep_chars is not None:
            parent.cancel()
        return parent

    def _history(self, request: ResponseRequest, parent: Response | None) -> History:
        if parent and not parent.turn:
            raise _no_parent("a response to a raw prompt, or one that never ran")
        fields = request.fields
        given = read_input(
            [] if fields.input is None else fields.input,
            lambda item_id: self._store.get_item(item_id, self._scope),
        )
        return History(parent.turn if parent else None, given, fields.keep_chars, self._decode)

    def _decode(self, token_ids: list[int]) -> str:
        tokenizer = self._served.tokenizer
        assert tokenizer, "only a chat has turns, and a chat needs a tokenizer"
        return tokenizer.decode(token_ids)


def _no_parent(named: str) -> ApiError:
    # Some clients answer this code by sending the whole history, which works.
    message = f"previous_response_id names {named}. Send the whole conversation as input"
    return ApiError(400, message, param="previous_response_id", code="previous_response_not_found")
