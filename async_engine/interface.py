"""What an engine and a stream offer, whether the model runs here, on replicas or in a server."""

from contextlib import AbstractAsyncContextManager
from dataclasses import fields
from typing import Protocol, Self, runtime_checkable

from headrace.chat.prompt import Prompt
from headrace.chat.tokenizer import Tokenizer
from headrace.results import Delta, Result, Stats, Usage, joined
from headrace.sampler.params import SamplingParams

MAX_UNREAD_TOKENS = 256
"""A choice this far ahead of its reader is paused until the reader catches up."""


@runtime_checkable
class Stream(Protocol):
    """One request's output, as an async iterator of `Delta`s. `engine.stream` gives one."""

    prompt_token_ids: list[int]

    @property
    def usage(self) -> Usage:
        """Counts the tokens read so far, so it is final once the iteration ends."""

    def credit(self, tokens: int) -> None:
        """Let each choice of a stream with a `window` generate this many more tokens."""

    def abort(self) -> None:
        """Stop generating. Each unfinished choice gives one last delta, finished by "abort"."""

    def fail(self, error: Exception) -> None:
        """Stop generating, unless that has ended. The reader gets what was made, then `error`."""

    async def __anext__(self) -> Delta:
        """All that one choice has gained since it was last read."""

    def __aiter__(self) -> Self:
        return self


class Engine(Protocol):
    """`AsyncEngine` says what each of these means."""

    model: str

    @property
    def ready(self) -> bool: ...

    @property
    def device(self) -> str: ...

    @property
    def context_length(self) -> int: ...

    @property
    def tokenizer(self) -> Tokenizer | None: ...

    def stats(self) -> Stats: ...

    async def wait_failed(self) -> BaseException: ...

    def stream(
        self, prompt: Prompt, params: SamplingParams | None = None, *, window: int | None = None
    ) -> AbstractAsyncContextManager[Stream]: ...

    async def generate(self, prompt: Prompt, params: SamplingParams | None = None) -> Result:
        """Run a request to its end."""
        deltas: dict[int, list[Delta]] = {}
        async with self.stream(prompt, params) as stream:
            async for delta in stream:
                deltas.setdefault(delta.index, []).append(delta)
        choices = [joined(deltas[index]) for index in sorted(deltas)]
        return Result(
            **{field.name: getattr(choices[0], field.name) for field in fields(Delta)},
            choices=choices,
            prompt_token_ids=stream.prompt_token_ids,
            usage=stream.usage,
        )
