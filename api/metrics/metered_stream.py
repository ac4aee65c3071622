"""An engine stream that counts what is read from it. Every route reads through one."""

from dataclasses import dataclass
from time import monotonic

from headrace import Delta, Stream, Usage
from headrace.api.metrics.tally import Tally


@dataclass(slots=True)
class _ChoiceTimes:
    tokens: int = 0
    first_at: float = 0.0
    last_at: float = 0.0
    has_ended: bool = False


class MeteredStream(Stream):
    """Times are taken as a route reads, so they are the ones that a client meets."""

    def __init__(self, stream: Stream, choices: int, tally: Tally, started: float) -> None:
        self.prompt_token_ids = stream.prompt_token_ids
        self._stream = stream
        self._tally = tally
        self._started = started
        self._choices = [_ChoiceTimes() for _ in range(choices)]
        self._prompt_is_counted = False

    @property
    def usage(self) -> Usage:
        return self._stream.usage

    def credit(self, tokens: int) -> None:
        self._stream.credit(tokens)

    def abort(self) -> None:
        self._stream.abort()

    def fail(self, error: Exception) -> None:
        self._stream.fail(error)

    async def __anext__(self) -> Delta:
        try:
            delta = await self._stream.__anext__()
        except StopAsyncIteration:
            raise
        except Exception:
            self.end("error")
            raise
        choice = self._choices[delta.index]
        if tokens := len(delta.token_ids):
            now = monotonic()
            if choice.tokens:
                self._tally.gaps.add(now - choice.last_at)
            else:
                choice.first_at = now
                self._tally.first_token.add(now - self._started)
                self._count_prompt()
            choice.last_at = now
            choice.tokens += tokens
            self._tally.generated_tokens += tokens
        if delta.finish_reason:
            self._end_choice(choice, delta.finish_reason)
        return delta

    def end(self, reason: str) -> None:
        """Count the choices whose end was never read."""
        for choice in self._choices:
            self._end_choice(choice, reason)

    def _end_choice(self, choice: _ChoiceTimes, reason: str) -> None:
        if choice.has_ended:
            return
        choice.has_ended = True
        if reason in ("stop", "length"):
            self._count_prompt()  # A request for no tokens has read its prompt too.
        tally = self._tally
        tally.endings[reason] += 1
        tally.durations.add(monotonic() - self._started)
        tally.prompt_lengths.add(len(self.prompt_token_ids))
        tally.output_lengths.add(choice.tokens)
        if choice.tokens > 1:
            tally.mean_gaps.add((choice.last_at - choice.first_at) / (choice.tokens - 1))

    def _count_prompt(self) -> None:
        """Once the model has read it: one that is dropped in the queue is no cache miss."""
        if not self._prompt_is_counted:
            self._prompt_is_counted = True
            usage = self.usage
            self._tally.prompt_tokens += usage.prompt_tokens
            self._tally.cached_tokens += usage.cached_tokens
