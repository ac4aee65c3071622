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
    model: str

    @property
    def ready(self) -> bool:
        """Whether it can generate right now."""

    @property
    def device(self) -> str:
        """What the model runs on, in words."""

    @property
    def context_length(self) -> int:
        """Most tokens in a prompt and its output together."""

    @property
    def tokenizer(self) -> Tokenizer | None:
        """None for a model that has no tokenizer, and so takes and gives token ids alone."""

    def stats(self) -> Stats:
        """What it is doing, and where its time has gone."""

    async def wait_failed(self) -> BaseException:
        """Return the cause if the engine fails. Until then, wait."""

    def stream(
        self, prompt: Prompt, params: SamplingParams | None = None, *, window: int | None = None
    ) -> AbstractAsyncContextManager[Stream]:
        """Start a request on text, token ids, messages or a `Chat`. Leaving the block frees it.

        With a `window`, generation stays at most that many tokens ahead of `Stream.credit`.
        """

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
