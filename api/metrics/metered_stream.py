"""An engine stream that counts what is read from it. Every route reads through one."""

from dataclasses import dataclass
from time import monotonic

from headrace import Delta, Usage
from headrace.api.metrics.tally import Tally
from headrace.interface import TimedStream


@dataclass(slots=True)
class _ChoiceTimes:
    tokens: int = 0
    first_at: float = 0.0
    last_at: float = 0.0
    has_ended: bool = False


class MeteredStream(TimedStream):
    """Times are taken as a route reads, so they are the ones that a client meets."""

    def __init__(self, stream: TimedStream, choices: int, tally: Tally, started: float) -> None:
        self.prompt_token_ids = stream.prompt_token_ids
        self._stream = stream
        self._tally = tally
        self._started = started
        self._accepted = monotonic()
        self._unended = choices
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

    def seconds_unseated(self, index: int) -> float | None:
        return self._stream.seconds_unseated(index)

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
            self._end_choice(delta.index, delta.finish_reason)
        return delta

    def end(self, reason: str) -> None:
        """Count the choices whose end was never read."""
        for index in range(len(self._choices)):
            self._end_choice(index, reason)

    def _end_choice(self, index: int, reason: str) -> None:
        if (choice := self._choices[index]).has_ended:
            return
        choice.has_ended = True
        if reason in ("stop", "length"):
            self._count_prompt()  # A request for no tokens has read its prompt too.
        tally, now = self._tally, monotonic()
        tally.endings[reason] += 1
        tally.durations.add(now - self._started)
        tally.prompt_lengths.add(len(self.prompt_token_ids))
        tally.output_lengths.add(choice.tokens)
        if choice.tokens > 1:
            tally.mean_gaps.add((choice.last_at - choice.first_at) / (choice.tokens - 1))
        # The three phases add up to the duration, even for a choice that ended in the queue.
        unseated = self.seconds_unseated(index)
        reading_ended = choice.first_at if choice.tokens else now
        seated = now if unseated is None else min(self._accepted + unseated, reading_ended)
        tally.queue_times.add(seated - self._started)
        tally.prefill_times.add(reading_ended - seated)
        tally.decode_times.add(now - reading_ended)
        self._unended -= 1
        if not self._unended:
            tally.longest_outputs.add(max(each.tokens for each in self._choices))

    def _count_prompt(self) -> None:
        """Once the model has read it: one that is dropped in the queue is no cache miss."""
        if not self._prompt_is_counted:
            self._prompt_is_counted = True
            usage = self.usage
            self._tally.prompt_tokens += usage.prompt_tokens
            self._tally.cached_tokens += usage.cached_tokens
