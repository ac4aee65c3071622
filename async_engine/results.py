"""What the engine gives back."""

from dataclasses import dataclass
from typing import Literal

FinishReason = Literal["stop", "length", "abort"]


@dataclass(frozen=True, slots=True)
class Logprob:
    """One token's log-probability at one position."""

    token_id: int
    logprob: float
    """May be minus infinity, never NaN."""
    rank: int
    """1 for the likeliest token. Tokens that tie share a rank."""
    token: str | None = None
    """A label for people: the token's bytes as text. None when only ids were asked for."""
    token_bytes: bytes | None = None
    top: tuple["Logprob", ...] = ()
    """The likeliest tokens at this position, best first."""


@dataclass(frozen=True, slots=True)
class Delta:
    """All that one choice has gained since it was last read."""

    index: int
    """Which of the request's `n` choices this is."""
    text: str
    token_ids: list[int]
    """A final stop token is listed here, though its text is not shown."""
    logprobs: list[Logprob] | None = None
    """One for each of `token_ids`, if asked for."""
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None
    """The stop string or stop token id that ended the choice."""
    prompt_logprobs: list[Logprob | None] | None = None
    """On a choice's first delta, if asked for. The first prompt token has none."""


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    """Summed over all choices."""
    cached_tokens: int
    """Prompt tokens that came from the prefix cache."""

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens


@dataclass(frozen=True, slots=True, kw_only=True)
class Result(Delta):
    """A finished request. Its own fields are those of the first choice."""

    choices: list[Delta]
    prompt_token_ids: list[int]
    usage: Usage


@dataclass(frozen=True, slots=True)
class Progress:
    """How far start-up has come, in bytes."""

    phase: Literal["download", "load"]
    done: int
    total: int
