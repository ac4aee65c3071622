"""The engine as every route sees it."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING

from headrace import EngineError, SamplingParams, Usage
from headrace.api.connections import current_connection
from headrace.api.errors import ApiError
from headrace.api.limits import Limits
from headrace.api.logs import log
from headrace.api.metrics.metered_stream import MeteredStream
from headrace.api.metrics.tally import Tally
from headrace.api.responses.settings import ResponseSettings
from headrace.api.wire import Json

if TYPE_CHECKING:
    from headrace import AsyncEngine
    from headrace.chat.prompt import Prompt
    from headrace.stats import Stats


class ServedModel:
    """A model's public name and, once it has loaded, its engine."""

    def __init__(
        self, name: str, responses: ResponseSettings | None = None, limits: Limits | None = None
    ) -> None:
        self.name = name
        self.responses = responses or ResponseSettings()
        self.limits = limits or Limits()
        self.is_draining = False
        """Once set, open streams go on and no new one starts."""
        self.open_streams = 0
        self.tally = Tally()
        self.created = int(time.time())
        self._engine: AsyncEngine | None = None

    def attach(self, engine: "AsyncEngine") -> None:
        self._engine = engine

    @property
    def ready(self) -> bool:
        return self._engine is not None and self._engine.ready and not self.is_draining

    @property
    def engine(self) -> "AsyncEngine":
        if self._engine is None:
            raise EngineError("the model is still loading")
        return self._engine

    @property
    def request_defaults(self) -> Json:
        """Without a tokenizer there is no text, so the ids are the answer."""
        return {"return_token_ids": self.engine.tokenizer is None}

    def stats(self) -> "Stats | None":
        """None while the model loads."""
        return self._engine.stats() if self._engine else None

    def check_admitting(self) -> None:
        if self.is_draining:
            raise EngineError("the server is stopping")

    def check_name(self, requested: str | None) -> None:
        if requested not in (None, self.name):
            message = f"this server has only the model {self.name!r}"
            raise ApiError(404, message, param="model", code="model_not_found")

    @asynccontextmanager
    async def stream(
        self, request_id: str, prompt: "Prompt", params: SamplingParams, window: int | None = None
    ) -> AsyncIterator[MeteredStream]:
        """Run one engine request, and count and log it however it ends."""
        self.check_admitting()
        self.limits.check(prompt, params)
        started = time.monotonic()
        connection = current_connection.get()
        on_stall = connection.on_stall if connection else set()
        self.open_streams += 1
        try:
            async with self.engine.stream(prompt, params, window=window) as stream:
                on_stall.add(stream._fail)
                metered = MeteredStream(stream, params.n, self.tally, started)
                try:
                    yield metered
                finally:
                    metered.end("abort")
                    on_stall.discard(stream._fail)
                    _log_ending(request_id, stream.usage, time.monotonic() - started)
        finally:
            self.open_streams -= 1


def _log_ending(request_id: str, usage: Usage, seconds: float) -> None:
    log.info(
        "request ended",
        id=request_id,
        prompt_tokens=usage.prompt_tokens,
        cached_tokens=usage.cached_tokens,
        output_tokens=usage.completion_tokens,
        seconds=round(seconds, 3),
    )
