"""An engine in this process, with no wire between."""

import time
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import fields
from typing import Any

import headrace
from headrace.load_tests.exchange import BenchError, Exchange
from headrace.load_tests.targets.target import RequestFailed, Target
from headrace.options import EngineOptions


@asynccontextmanager
async def in_process(model: str, options: Mapping[str, Any], chat: bool) -> AsyncIterator[Target]:
    async def send(exchange: Exchange) -> None:
        prompt = exchange.messages() if chat else exchange.prompt()
        settings = {"max_tokens": exchange.turn.max_tokens, **exchange.turn.fields}
        try:
            async with engine.stream(prompt, headrace.SamplingParams(**settings)) as stream:
                async for delta in stream:
                    if delta.token_ids:
                        exchange.add_frame(time.monotonic(), delta.text, len(delta.token_ids))
        except (headrace.InvalidRequest, headrace.GenerationError, headrace.EngineError) as error:
            raise RequestFailed(str(error)) from None
        usage = stream.usage
        exchange.prompt_tokens, exchange.cached_tokens = usage.prompt_tokens, usage.cached_tokens
        exchange.reported_tokens = usage.completion_tokens

    check_names("--engine-options", options, EngineOptions)
    async with AsyncExitStack() as stack:
        try:
            # Naming the class is what imports torch.
            engine = await stack.enter_async_context(headrace.AsyncEngine(model, **options))
        except headrace.LoadError as error:
            raise BenchError(str(error)) from None
        yield send


def check_names(flag: str, given: Mapping[str, Any], settings: type[Any]) -> None:
    if unknown := sorted(given.keys() - {field.name for field in fields(settings)}):
        raise BenchError(f"{flag} has {unknown[0]!r}, which is no field of {settings.__name__}")
