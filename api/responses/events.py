"""The events of one response, made from the engine's deltas."""

import time
from collections.abc import Iterator

from headrace import Delta, Usage
from headrace.api.logprobs import with_bytes
from headrace.api.responses.request import ResponseRequest
from headrace.api.wire import Json, new_id


class ResponseEvents:
    """Call `start`, `add` for each delta, then `finish` or `fail`.

    Nothing in an event changes once it is given out, so events can be kept and sent again.
    """

    def __init__(self, response_id: str, model: str, request: ResponseRequest) -> None:
        self._header = {
            "id": response_id,
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "error": None,
            "incomplete_details": None,
            **request.settings,
        }
        self._message = _MessageItem(output_index=0, return_token_ids=request.return_token_ids)
        self._finish_reason: str | None = None
        self._next_number = 0

    def start(self) -> Iterator[Json]:
        response: Json = {**self._header, "status": "in_progress", "output": [], "usage": None}
        yield self._numbered({"type": "response.created", "response": response})
        yield self._numbered({"type": "response.in_progress", "response": response})
        yield from map(self._numbered, self._message.open())

    def add(self, delta: Delta) -> Iterator[Json]:
        self._finish_reason = delta.finish_reason
        return map(self._numbered, self._message.add(delta))

    def finish(self, usage: Usage) -> Iterator[Json]:
        status = "completed" if self._finish_reason == "stop" else "incomplete"
        yield from map(self._numbered, self._message.close(status))
        # A cancelled response gives no reason, since strict clients know none that fits.
        details = {"reason": "max_output_tokens"} if self._finish_reason == "length" else None
        yield self._terminal(status, status, usage, {"incomplete_details": details})

    def fail(self, message: str, usage: Usage) -> Iterator[Json]:
        error = {"code": "server_error", "message": message}
        yield self._terminal("failed", "incomplete", usage, {"error": error})

    def _terminal(self, status: str, item_status: str, usage: Usage, outcome: Json) -> Json:
        response = {
            **self._header,
            **outcome,
            "status": status,
            "output": [self._message.to_json(item_status)],
            "usage": _usage_json(usage),
        }
        return self._numbered({"type": f"response.{status}", "response": response})

    def _numbered(self, event: Json) -> Json:
        event["sequence_number"] = self._next_number
        self._next_number += 1
        return event


class _MessageItem:
    """An assistant message with one text part."""

    def __init__(self, output_index: int, return_token_ids: bool) -> None:
        self._id = new_id("msg_")
        self._output_index = output_index
        self._part_address = {"item_id": self._id, "output_index": output_index, "content_index": 0}
        self._return_token_ids = return_token_ids
        self._texts: list[str] = []
        self._logprobs: list[Json] = []

    def open(self) -> Iterator[Json]:
        item = {**self.to_json("in_progress"), "content": []}
        yield self._item_event("response.output_item.added", item)
        yield {"type": "response.content_part.added", **self._part_address, "part": self._part()}

    def add(self, delta: Delta) -> Iterator[Json]:
        logprobs = [with_bytes(record) for record in delta.logprobs or ()]
        if not (delta.text or logprobs or (self._return_token_ids and delta.token_ids)):
            return
        self._texts.append(delta.text)
        self._logprobs += logprobs
        event = {
            "type": "response.output_text.delta",
            **self._part_address,
            "delta": delta.text,
            "logprobs": logprobs,
        }
        if self._return_token_ids:
            event["token_ids"] = delta.token_ids
        yield event

    def close(self, status: str) -> Iterator[Json]:
        item = self.to_json(status)
        [part] = item["content"]
        yield {
            "type": "response.output_text.done",
            **self._part_address,
            "text": part["text"],
            "logprobs": part["logprobs"],
        }
        yield {"type": "response.content_part.done", **self._part_address, "part": part}
        yield self._item_event("response.output_item.done", item)

    def to_json(self, status: str) -> Json:
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "status": status,
            "content": [self._part()],
        }

    def _part(self) -> Json:
        return {
            "type": "output_text",
            "text": "".join(self._texts),
            "annotations": [],
            "logprobs": self._logprobs.copy(),
        }

    def _item_event(self, kind: str, item: Json) -> Json:
        return {"type": kind, "output_index": self._output_index, "item": item}


def _usage_json(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": usage.total_tokens,
    }
