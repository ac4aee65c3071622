"""Counts a websocket's unread bytes, which aiohttp keeps out of sight until a message is whole."""

import asyncio
from typing import Any, cast

import anyio

from headrace.api.body_budget import Account, BodyBudget, Claim
from headrace.api.errors import ApiError

_FRAMING_BYTES = 128
"""At least a frame's header."""
_SHORT_FRAGMENT = 2**12
"""The framing of much shorter fragments stays counted, which is their sender's loss."""


class Inflow:
    """It stands between a transport and its protocol. After a refusal, all data is dropped."""

    def __init__(self, transport: asyncio.Transport, budget: BodyBudget) -> None:
        self._protocol = cast(asyncio.Protocol, transport.get_protocol())
        # Not the socket's account, or a cancel could be refused for the very requests that it ends.
        self._claim = Claim(Account(budget))
        self._unread = 0
        self._refusal: ApiError | None = None
        self._refused = anyio.Event()
        transport.set_protocol(cast(asyncio.Protocol, self))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._protocol, name)

    def data_received(self, data: bytes) -> None:
        if self._refusal:
            return
        try:
            self._claim.resize(self._unread + len(data))
        except ApiError as refusal:
            self._refusal = refusal.with_traceback(None)
            self._refused.set()
        else:
            self._unread += len(data)
            self._protocol.data_received(data)

    def connection_lost(self, error: Exception | None) -> None:
        self._unread = 0
        self._claim.release()
        self._protocol.connection_lost(error)

    def note_read(self, payload_bytes: int) -> None:
        framing = _FRAMING_BYTES * (1 + payload_bytes // _SHORT_FRAGMENT)
        self._unread = max(0, self._unread - payload_bytes - framing)
        self._claim.resize(self._unread)

    async def refusal(self) -> ApiError:
        while not self._refusal:
            await self._refused.wait()
        return self._refusal
