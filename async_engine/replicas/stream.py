"""The stream of a request that runs on a replica."""

from collections.abc import Callable
from copy import copy

from headrace.interface import MAX_UNREAD_TOKENS
from headrace.replicas.messages import Abort, Command, Credit, Leave, Read, Start, StreamDelta
from headrace.requests.buffered_stream import BufferedStream
from headrace.results import Delta, joined
from headrace.sampler.params import SamplingParams


class RemoteStream(BufferedStream):
    def __init__(self, key: int, params: SamplingParams, send: Callable[[Command], None]) -> None:
        super().__init__([], params.n, params.prompt_logprobs is not None)
        self.on_first_choice_read: Callable[[list[int]], None] | None = None
        self._key = key
        self._send = send
        # Half the limit, so that a reader who keeps up never makes the replica wait.
        self._report_every = MAX_UNREAD_TOKENS * params.n // 2
        self._unread: dict[int, list[StreamDelta]] = {}
        self._first_choice: list[int] = []
        self._unreported = self._cached = 0
        self._unseated: dict[int, float | None] = {}

    def start_order(self) -> None:
        self._send(Start(self._key))

    def seconds_unseated(self, index: int) -> float | None:
        return self._unseated.get(index)

    def abort(self) -> None:
        """The last deltas come from the replica, which alone knows the text it held back."""
        if self._generating:
            self._send(Abort(self._key))

    async def wait_opened(self) -> None:
        """Raise the replica's refusal, if it refuses."""
        while not self.prompt_token_ids:
            if self._error:
                raise copy(self._error)  # Its traceback would tie the stream's own into a cycle.
            await self._arrived.wait()

    def open(self, prompt_token_ids: list[int]) -> None:
        self.prompt_token_ids = prompt_token_ids
        self._arrived.send()

    def accept(self, arrival: StreamDelta) -> None:
        if self._generating:
            delta, self._cached = arrival.delta, arrival.cached_tokens
            self._unseated[delta.index] = arrival.seconds_unseated
            self._unread.setdefault(delta.index, []).append(arrival)
            self._publish(delta.index, delta.finish_reason is not None)

    def leave(self) -> None:
        """Free the request on the replica."""
        self._announce_first_choice()
        self._stop()

    def _take(self, index: int) -> tuple[Delta, int]:
        unread = self._unread.pop(index)
        delta = unread[0].delta if len(unread) == 1 else joined([each.delta for each in unread])
        self._unreported += len(delta.token_ids)
        if self._unreported >= self._report_every:
            self._send(Read(self._key, self._unreported))
            self._unreported = 0
        if index == 0:
            self._first_choice += delta.token_ids
            if delta.finish_reason:
                # Not only on leaving: the next turn may start before that.
                self._announce_first_choice()
        return delta, sum([each.reasoning_tokens for each in unread])

    def _cached_tokens(self) -> int:
        return self._cached

    def _grant(self, tokens: int) -> None:
        self._send(Credit(self._key, tokens))

    def _release(self) -> None:
        self._send(Leave(self._key))

    def _announce_first_choice(self) -> None:
        if announce := self.on_first_choice_read:
            self.on_first_choice_read = None
            announce(self._first_choice)
