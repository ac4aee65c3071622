"""One request's output from a replica, with the interface of the engine's `Stream`."""

import asyncio
from collections.abc import Callable
from typing import Annotated, Self

from anyio.lowlevel import checkpoint
from msgspec import Meta

from headrace.checks import checked
from headrace.replicas.messages import (
    MAX_UNREAD_TOKENS,
    Abort,
    Command,
    Credit,
    Leave,
    Piece,
    Read,
)
from headrace.results import Delta, Usage, joined


class RemoteStream:
    def __init__(self, key: int, choices: int, send: Callable[[Command], None]) -> None:
        self.prompt_token_ids: list[int] = []
        self.generating = choices
        """Choices whose last delta has yet to arrive."""
        self.on_first_choice_read: Callable[[list[int]], None] | None = None
        self._key = key
        self._send = send
        # Half the limit, so that a reader who keeps up never makes the replica wait.
        self._report_every = MAX_UNREAD_TOKENS * choices // 2
        self._unread: dict[int, list[Piece]] = {}
        self._arrived = asyncio.Event()
        self._error: Exception | None = None
        self._first_choice: list[int] = []
        self._tokens_read = self._tokens_reported = self._reasoning_read = self._cached_tokens = 0

    @property
    def usage(self) -> Usage:
        return Usage(
            len(self.prompt_token_ids), self._tokens_read, self._cached_tokens, self._reasoning_read
        )

    def credit(self, tokens: int) -> None:
        checked("tokens", tokens, Annotated[int, Meta(ge=0)])
        if self.generating and tokens:
            self._send(Credit(self._key, tokens))

    def abort(self) -> None:
        """The last deltas come from the replica, which alone knows the text it held back."""
        if self.generating:
            self._send(Abort(self._key))

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Delta:
        if self._unread:
            # The loop gets a turn at every read, before the delta is taken so that none is lost.
            await checkpoint()
        while not self._unread:
            if self._error:
                raise self._error
            if not self.generating:
                raise StopAsyncIteration
            await self._next_arrival()
        pieces = self._unread.pop(next(iter(self._unread)))
        delta = pieces[0].delta if len(pieces) == 1 else joined([each.delta for each in pieces])
        for piece in pieces:
            self._reasoning_read += piece.reasoning_tokens
        self._count(delta)
        return delta

    async def wait_opened(self) -> None:
        """Raise the replica's refusal, if it refuses."""
        while not self.prompt_token_ids:
            if self._error:
                raise self._error
            await self._next_arrival()

    def open(self, prompt_token_ids: list[int]) -> None:
        self.prompt_token_ids = prompt_token_ids
        self._arrived.set()

    def accept(self, piece: Piece) -> None:
        if self.generating:
            self._unread.setdefault(piece.delta.index, []).append(piece)
            self._cached_tokens = piece.cached_tokens
            self.generating -= piece.delta.finish_reason is not None
            self._arrived.set()

    def leave(self) -> None:
        """Free the request on the replica."""
        self._announce_first_choice()
        if self.generating:
            self.generating = 0
            self._send(Leave(self._key))
            self._arrived.set()

    def _fail(self, error: Exception) -> None:
        """The reader gets what has arrived, and then the error."""
        if self.generating:
            self._error = error
            self.generating = 0
            self._send(Leave(self._key))
            self._arrived.set()

    def _count(self, delta: Delta) -> None:
        self._tokens_read += len(delta.token_ids)
        if (tokens := self._tokens_read - self._tokens_reported) >= self._report_every:
            self._tokens_reported = self._tokens_read
            self._send(Read(self._key, tokens))
        if delta.index == 0:
            self._first_choice += delta.token_ids
            if delta.finish_reason:
                # Not only on leaving: the next turn may start before that.
                self._announce_first_choice()

    def _announce_first_choice(self) -> None:
        if announce := self.on_first_choice_read:
            self.on_first_choice_read = None
            announce(self._first_choice)

    async def _next_arrival(self) -> None:
        self._arrived.clear()
        await self._arrived.wait()
