"""One request's output, from the reader's side."""

from functools import partial
from typing import Annotated, Self

import anyio
from anyio.lowlevel import checkpoint
from msgspec import Meta

from headrace.checks import checked
from headrace.errors import GenerationError
from headrace.pipeline import Pipeline
from headrace.requests.choice import Choice
from headrace.results import Delta, Usage
from headrace.scheduling.step import Chunk

MAX_UNREAD_TOKENS = 256
"""A choice this far ahead of its reader is paused until the reader catches up."""


class Stream:
    """An async iterator of `Delta`s. Get one from `AsyncEngine.stream`."""

    def __init__(
        self, pipeline: Pipeline, prompt_token_ids: list[int], choices: list[Choice]
    ) -> None:
        self.prompt_token_ids = prompt_token_ids
        self._pipeline = pipeline
        self._first_sequence = choices[0].sequence
        # Dicts for their order: choices take turns, and end in the order of their indexes.
        self._generating = dict.fromkeys(choices)
        self._readable: dict[Choice, None] = {}
        self._arrived: anyio.Event | None = None
        self._error: Exception | None = None
        self._tokens_read = self._reasoning_tokens_read = 0
        for choice in choices:
            pipeline.add(choice.sequence, partial(self._accept, choice))

    @property
    def usage(self) -> Usage:
        """Counts the tokens read so far, so it is final once the iteration ends."""
        return Usage(
            len(self.prompt_token_ids),
            self._tokens_read,
            self._first_sequence.cached_tokens,
            self._reasoning_tokens_read,
        )

    def credit(self, tokens: int) -> None:
        """Let each choice of a stream with a `window` generate this many more tokens."""
        checked("tokens", tokens, Annotated[int, Meta(ge=0)])
        for choice in self._generating:
            self._pipeline.credit(choice.sequence, tokens)

    def abort(self) -> None:
        """Stop generating. Each unfinished choice gives one last delta, finished by "abort"."""
        for choice in list(self._generating):
            try:
                choice.finish("abort")
            except Exception as error:
                return self._fail(_text_error(error))
            self._publish(choice)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Delta:
        if self._readable:
            # The loop gets a turn at every read, before the delta is taken so that none is lost.
            await checkpoint()
        while not self._readable:
            if self._error:
                raise self._error
            if not self._generating:
                raise StopAsyncIteration
            self._arrived = self._arrived or anyio.Event()
            await self._arrived.wait()
        choice = next(iter(self._readable))
        del self._readable[choice]
        self._pipeline.set_paused(choice.sequence, False)
        self._tokens_read += len(choice.unread_ids)
        self._reasoning_tokens_read += choice.unread_reasoning_tokens
        return choice.take_unread()

    def _accept(self, choice: Choice, chunk: Chunk) -> None:
        if chunk.end == "error":
            reason = "the model's logits are not finite, or the settings allow no token at all"
            if (grammar := choice.sequence.grammar) and grammar.error:
                reason = f"the grammar failed: {grammar.error}"
            return self._fail(GenerationError(reason))
        try:
            choice.accept(chunk)
        except Exception as error:  # This runs in the output stage, which all requests share.
            return self._fail(_text_error(error))
        if choice.unread_ids or choice.finish_reason:
            self._publish(choice)

    def _publish(self, choice: Choice) -> None:
        if choice.finish_reason:
            del self._generating[choice]
            self._pipeline.remove(choice.sequence)
        elif len(choice.unread_ids) >= MAX_UNREAD_TOKENS:
            self._pipeline.set_paused(choice.sequence, True)
        self._readable[choice] = None
        if self._arrived:
            self._pipeline.waker.wake_soon(self._arrived)
            self._arrived = None

    def _fail(self, error: Exception) -> None:
        """The reader gets what has been generated, and then the error."""
        for choice in self._generating:
            self._pipeline.remove(choice.sequence)
            self._error = error
        self._generating.clear()
        if self._arrived:  # Not through the waker, which a failure may have ended.
            self._arrived.set()
            self._arrived = None


def _text_error(cause: Exception) -> GenerationError:
    error = GenerationError(f"the output could not be turned into text: {cause!r}")
    error.__cause__ = cause
    return error
