"""What the engine is doing and where its time goes."""

from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class StageSeconds:
    """Time since start-up. The four stages count the host's work, and not their waiting."""

    schedule: float = 0.0
    forward: float = 0.0
    sample: float = 0.0
    output: float = 0.0
    device: float = 0.0
    overlapped: float = 0.0
    """The part of `output` during which the device was busy with the next step."""


@dataclass(frozen=True, slots=True)
class Stats:
    running: int
    """Sequences that hold a place on the device. A request has `n` sequences."""
    waiting: int
    total_blocks: int
    """A block of the KV pool takes 16 tokens, and is either held, cached or free."""
    held_blocks: int
    cached_blocks: int
    free_blocks: int
    steps: int
    computed_tokens: int
    """Tokens that went through the model. Prefix cache hits do not."""
    preemptions: int
    drafted_tokens: int
    accepted_tokens: int
    """Of the drafted ones."""
    stage_seconds: StageSeconds
    uptime_seconds: float = field(default=0.0, compare=False)
    """Since start-up. What `stage_seconds.device` leaves of it, the device was idle."""

    @property
    def cache_usage(self) -> float:
        """The share of the KV pool that running sequences hold."""
        return self.held_blocks / self.total_blocks
