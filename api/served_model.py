"""The engine as every route sees it."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING

from headrace import EngineError, SamplingParams
from headrace.api.errors import ApiError
from headrace.api.logs import log
from headrace.api.responses.settings import ResponseSettings
from headrace.api.wire import Json

if TYPE_CHECKING:
    from headrace import AsyncEngine
    from headrace.admission import Prompt
    from headrace.stream import Stream


class ServedModel:
    """A model's public name and, once it has loaded, its engine."""

    def __init__(self, name: str, responses: ResponseSettings | None = None) -> None:
        self.name = name
        self.responses = responses or ResponseSettings()
        self.created = int(time.time())
        self._engine: AsyncEngine | None = None

    def attach(self, engine: "AsyncEngine") -> None:
        self._engine = engine

    @property
    def ready(self) -> bool:
        return self._engine is not None and self._engine.ready

    @property
    def engine(self) -> "AsyncEngine":
        if self._engine is None:
            raise EngineError("the model is still loading")
        return self._engine

    @property
    def request_defaults(self) -> Json:
        """Without a tokenizer there is no text, so the ids are the answer."""
        return {"return_token_ids": self.engine.tokenizer is None}

    def check_name(self, requested: str | None) -> None:
        if requested not in (None, self.name):
            message = f"this server has only the model {self.name!r}"
            raise ApiError(404, message, param="model", code="model_not_found")

    @asynccontextmanager
    async def stream(
        self, request_id: str, prompt: "Prompt", params: SamplingParams, window: int | None = None
    ) -> AsyncIterator["Stream"]:
        """Run one engine request, and log its size however it ends."""
        started = time.monotonic()
        async with self.engine.stream(prompt, params, window=window) as stream:
            try:
                yield stream
            finally:
                usage = stream.usage
                log.info(
                    "request ended",
                    id=request_id,
                    prompt_tokens=usage.prompt_tokens,
                    cached_tokens=usage.cached_tokens,
                    output_tokens=usage.completion_tokens,
                    seconds=round(time.monotonic() - started, 3),
                )
