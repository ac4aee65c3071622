"""One request, and the record of what came back and when."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

Message = Mapping[str, Any]


class BenchError(Exception):
    """A run cannot start or go on. The message says what to change."""


@dataclass(frozen=True, slots=True)
class UserTurn:
    """What a user adds to a conversation: text or token ids as `prompt`, or else `messages`."""

    prompt: str | Sequence[int]
    max_tokens: int
    fields: Mapping[str, Any] = field(default_factory=dict)
    """Sampling fields, sent as they are."""
    messages: Sequence[Message] = ()

    def as_messages(self) -> Sequence[Message]:
        return self.messages or [{"role": "user", "content": self.prompt}]


UserTurns = Sequence[UserTurn]


@dataclass(slots=True)
class Exchange:
    """Filled in as the reply streams. Times are of `time.monotonic`, as a trace's are."""

    turn: UserTurn
    planned: float
    """When it was due. Latency counts from here, however late it was sent."""
    earlier: Sequence["Exchange"] = ()
    frame_times: list[float] = field(default_factory=list)
    frame_texts: list[str] = field(default_factory=list)
    frame_tokens: list[int] = field(default_factory=list)
    """0 where the server does not say."""
    response_id: str | None = None
    prompt_tokens: int = 0
    cached_tokens: int = 0
    reported_tokens: int | None = None
    ended: float | None = None
    """None if the run was stopped first."""
    error: str | None = None

    def add_frame(self, now: float, text: str, tokens: int) -> None:
        # Flat lists: an object for each token would keep the garbage collector busy.
        self.frame_times.append(now)
        self.frame_texts.append(text)
        self.frame_tokens.append(tokens)

    def prompt(self) -> str | Sequence[int]:
        """The conversation so far, with no chat template."""
        if not self.earlier:
            return self.turn.prompt
        return "".join(f"{past.turn.prompt}{past.text}\n" for past in self.earlier) + str(
            self.turn.prompt
        )

    def messages(self) -> list[Message]:
        history: list[Message] = []
        for past in self.earlier:
            history += [*past.turn.as_messages(), {"role": "assistant", "content": past.text}]
        return [*history, *self.turn.as_messages()]

    @property
    def text(self) -> str:
        return "".join(self.frame_texts)

    @property
    def completed(self) -> bool:
        return self.ended is not None and self.error is None

    @property
    def output_tokens(self) -> int:
        if self.reported_tokens is not None:
            return self.reported_tokens
        return sum(tokens or 1 for tokens in self.frame_tokens)

    @property
    def first_token_seconds(self) -> float | None:
        return self.frame_times[0] - self.planned if self.frame_times else None

    @property
    def gaps(self) -> list[float]:
        """Not divided among a frame's tokens, which would turn one stall into many short waits."""
        return [later - sooner for sooner, later in pairwise(self.frame_times)]

    @property
    def seconds_per_token(self) -> float | None:
        """The mean after the first frame, all of whose tokens were made before it was sent."""
        if len(self.frame_times) < 2:
            return None
        total = self.output_tokens
        later = total - (self.frame_tokens[0] or total / len(self.frame_times))
        return (self.frame_times[-1] - self.frame_times[0]) / later if later > 0 else None
