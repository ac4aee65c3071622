"""A reply from any route, reduced to what must not depend on the crowd."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

import msgspec

Json = dict[str, Any]


class BadReply(Exception):
    """An error, a gap or a wrong order, where a well-behaved client is owed an answer."""


@dataclass(slots=True)
class Reply:
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    tokens: int = 0
    """As `usage` has it."""
    ending: str | None = None
    id: str = field(default="", compare=False)
    events: int = field(default=0, compare=False)

    def add_completion(self, chunk: Json) -> None:
        """A whole text or chat completion, or one chunk of it."""
        if "error" in chunk:
            raise BadReply(str(chunk["error"]))
        if usage := chunk.get("usage"):
            self.tokens = usage["completion_tokens"]
        for choice in chunk["choices"]:
            message = choice.get("message") or choice.get("delta") or {}
            self.text += choice.get("text") or message.get("content") or ""
            self.token_ids += choice.get("token_ids") or []
            scores = choice.get("logprobs") or {}
            self.logprobs += scores.get("token_logprobs") or _scores(scores.get("content"))
            self.ending = choice["finish_reason"]

    def add_event(self, event: Json) -> None:
        if event["type"] in ("error", "response.failed"):
            raise BadReply(str(event.get("error") or event["response"]["error"]))
        if event["sequence_number"] != self.events:
            raise BadReply(f"event {event['sequence_number']} came in place of {self.events}")
        self.events += 1
        if "delta" in event:
            self.text += event["delta"]
            self.token_ids += event.get("token_ids") or []
            self.logprobs += _scores(event.get("logprobs"))
        elif event["type"] == "response.created":
            self.id = event["response"]["id"]
        elif event["type"] in ("response.completed", "response.incomplete"):
            self._end(event["response"])
            if len(self.token_ids) != self.tokens:
                raise BadReply(f"{len(self.token_ids)} of {self.tokens} tokens arrived")

    def add_response(self, response: Json) -> None:
        """A whole one, which holds no token ids."""
        for item in response["output"]:
            for part in item["content"]:
                self.text += part["text"]
                self.logprobs += _scores(part.get("logprobs"))
        self._end(response)

    async def read_events(
        self, receive: Callable[[], Awaitable[str | bytes]], until_first_token: bool = False
    ) -> None:
        while not (self.ending or (until_first_token and self.token_ids)):
            self.add_event(msgspec.json.decode(await receive()))

    def _end(self, response: Json) -> None:
        self.ending, self.tokens = response["status"], response["usage"]["output_tokens"]


def _scores(entries: list[Json] | None) -> list[float]:
    return [entry["logprob"] for entry in entries or ()]
