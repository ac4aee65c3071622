"""The reader's side of a stream, which is the same wherever the tokens are made."""

from abc import abstractmethod
from dataclasses import replace
from typing import Annotated

from anyio.lowlevel import checkpoint
from msgspec import Meta

from headrace.checks import checked
from headrace.interface import TimedStream
from headrace.results import Delta, Logprob, Usage
from headrace.signals import Signal


class BufferedStream(TimedStream):
    """A subclass keeps each choice's unread output, and calls `_publish` when there is more."""

    def __init__(self, prompt_token_ids: list[int], choices: int, scores_prompt: bool) -> None:
        self.prompt_token_ids = prompt_token_ids
        # Dicts for their order: choices take turns, and end in the order of their indexes.
        self._generating = dict.fromkeys(range(choices))
        self._readable: dict[int, None] = {}
        # The first choice brings the prompt's logprobs for all, so it must be read first.
        self._withheld: dict[int, None] | None = {} if scores_prompt else None
        self._unscored = set(range(choices)) if scores_prompt else None
        self._prompt_logprobs: list[Logprob | None] = []
        self._arrived = Signal()
        self._error: Exception | None = None
        self._tokens_read = self._reasoning_tokens_read = 0

    @property
    def usage(self) -> Usage:
        prompt_tokens, cached_tokens = len(self.prompt_token_ids), self._cached_tokens()
        return Usage(prompt_tokens, self._tokens_read, cached_tokens, self._reasoning_tokens_read)

    def credit(self, tokens: int) -> None:
        checked("tokens", tokens, Annotated[int, Meta(ge=0)])
        if self._generating and tokens:
            self._grant(tokens)

    def fail(self, error: Exception) -> None:
        if self._generating:
            self._error = error
            self._stop()

    async def __anext__(self) -> Delta:
        if self._readable:
            # The loop gets a turn at every read, before the delta is taken so that none is lost.
            await checkpoint()
        while not self._readable:
            if not self._generating:
                raise self._error or StopAsyncIteration
            await self._arrived.wait()
        index = next(iter(self._readable))
        del self._readable[index]
        delta, reasoning_tokens = self._take(index)
        if self._unscored and index in self._unscored:
            delta = self._with_prompt_logprobs(delta, self._unscored)
        self._tokens_read += len(delta.token_ids)
        self._reasoning_tokens_read += reasoning_tokens
        return delta

    def _publish(self, index: int, is_last: bool) -> None:
        if is_last:
            del self._generating[index]
        if self._withheld is None:
            self._readable[index] = None
        elif index:
            self._withheld[index] = None
        else:
            self._readable, self._withheld = {index: None, **self._withheld}, None
        self._arrived.send()

    def _with_prompt_logprobs(self, first: Delta, unscored: set[int]) -> Delta:
        records = first.prompt_logprobs or self._prompt_logprobs
        unscored.remove(first.index)
        self._prompt_logprobs = records if unscored else []
        return replace(first, prompt_logprobs=records.copy())

    def _stop(self) -> None:
        """End the unfinished choices without a last delta."""
        if self._generating:
            self._release()
            self._generating.clear()
            self._arrived.send()

    @abstractmethod
    def _take(self, index: int) -> tuple[Delta, int]:
        """A choice's unread output, and how many of its tokens were reasoning."""

    @abstractmethod
    def _cached_tokens(self) -> int: ...

    @abstractmethod
    def _grant(self, tokens: int) -> None: ...

    @abstractmethod
    def _release(self) -> None:
        """Free what the unfinished choices hold."""
