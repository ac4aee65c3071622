"""What the server and a replica tell each other. Both ways, many streams share one message."""

import pickle
from dataclasses import dataclass, field

import msgspec

from headrace.results import Delta
from headrace.stats import Stats


@dataclass(frozen=True, slots=True)
class Open:
    stream: int
    request: bytes
    """Prompt, params and window. Pickled alone, so that a bad one cannot spoil the others."""


@dataclass(frozen=True, slots=True)
class Credit:
    stream: int
    tokens: int


@dataclass(frozen=True, slots=True)
class Read:
    """The reader has taken this many more tokens."""

    stream: int
    tokens: int


@dataclass(frozen=True, slots=True)
class Abort:
    """Stop generating, and send the last deltas."""

    stream: int


@dataclass(frozen=True, slots=True)
class Leave:
    """Nobody will read any more."""

    stream: int


@dataclass(frozen=True, slots=True)
class Stop:
    """Close the engine."""


Command = Open | Credit | Read | Abort | Leave | Stop


@dataclass(frozen=True, slots=True)
class Loaded:
    device: str
    context_length: int
    pid: int


class StreamDelta(msgspec.Struct, array_like=True, gc=False):
    """A delta, and what reading it does to its stream's usage."""

    stream: int
    delta: Delta
    cached_tokens: int
    reasoning_tokens: int


@dataclass(slots=True)
class Update:
    """All that has happened on a replica since the update before, in the order of the fields."""

    stats: Stats | None = None
    loaded: Loaded | None = None
    opened: dict[int, list[int]] = field(default_factory=dict)
    """The prompt's token ids, for each stream that was accepted."""
    deltas: list[StreamDelta] = field(default_factory=list)
    errors: dict[int, Exception] = field(default_factory=dict)
    failure: Exception | None = None
    """Why the engine did not load, or cannot go on."""

    def to_bytes(self) -> bytes:
        # Pickle would run Python code for every delta.
        deltas = msgspec.msgpack.encode(self.deltas)
        return pickle.dumps(
            (self.stats, self.loaded, self.opened, deltas, self.errors, self.failure)
        )

    @staticmethod
    def from_bytes(data: bytes) -> "Update":
        stats, loaded, opened, deltas, errors, failure = pickle.loads(data)
        return Update(stats, loaded, opened, _DELTAS.decode(deltas), errors, failure)


_DELTAS = msgspec.msgpack.Decoder(list[StreamDelta])
