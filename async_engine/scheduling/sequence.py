"""One choice of one request, as the scheduler sees it."""

import sys
from dataclasses import dataclass, field

from headrace.cache.block_pool import BLOCK_SIZE
from headrace.cache.hash_chain import HashChain
from headrace.sampler.grammar import Grammar
from headrace.sampler.rows import NO_LOGPROBS
from headrace.sampler.settings import Settings
from headrace.scheduling.drafter import Drafter


@dataclass(eq=False, slots=True)
class TokenSequence:
    key: int
    """Never reused."""
    tokens: list[int]
    """The prompt, then each token as it is committed.

    A list, since an array measured no faster for a token and boxes each one again when it is read.
    An array would spare a full collection 12 ns a token, but those are rare.
    """
    max_tokens: int
    settings: Settings = field(default_factory=Settings)
    min_tokens: int = 0
    logprobs: int = NO_LOGPROBS
    prompt_logprobs: int = NO_LOGPROBS
    cache_salt: str | None = None
    grammar: Grammar | None = None
    allowance: int = sys.maxsize
    """How many tokens it may generate before it must wait for more credit."""

    prompt_length: int = field(init=False)
    max_length: int = field(init=False)
    hashes: HashChain = field(init=False)
    drafter: Drafter = field(init=False)
    next_scored: int = field(init=False)
    """The first prompt token whose logprob is still owed."""
    cached_tokens: int = field(init=False, default=0)
    was_seated: bool = field(init=False, default=False)
    paused: bool = field(init=False, default=False)

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)
        self.max_length = self.prompt_length + self.max_tokens
        self.hashes = HashChain(self.tokens, self.cache_salt)
        self.drafter = Drafter(self.tokens)
        self.next_scored = self.prompt_length if self.prompt_logprobs == NO_LOGPROBS else 1

    @property
    def is_held(self) -> bool:
        """It waits for its reader, to catch up or to give credit."""
        return self.paused or len(self.tokens) - self.prompt_length >= self.allowance

    def draft(self) -> list[int]:
        """A guess at its next tokens, unless drawing one of them depends on those before it."""
        generated = len(self.tokens) - self.prompt_length
        if self.grammar or self.settings.has_penalties or generated < max(1, self.min_tokens):
            return []
        # Checking n tokens draws n + 1.
        room = min(self.max_tokens, self.allowance) - generated - 1
        return self.drafter.propose()[:room] if room > 0 and not self.paused else []

    @property
    def owes_scores(self) -> bool:
        return self.next_scored < self.prompt_length

    @property
    def reusable_blocks(self) -> int:
        """A token's logits come from computing the one before it, so no cache can supply that."""
        first_wanted = self.next_scored if self.owes_scores else len(self.tokens)
        return (first_wanted - 1) // BLOCK_SIZE


@dataclass(eq=False, slots=True)
class Seat:
    """One stay of a sequence on the device.

    Work in flight refers to the seat, so whatever lands after an abort or a preemption is known to
    be stale, even if the sequence has a new seat by then.
    """

    sequence: TokenSequence
    slot: int
    blocks: tuple[int, ...]
    planned: int
    """Tokens computed or in flight."""
    indexed_blocks: int
    draws_in_flight: int = 0
    steps_in_flight: int = 0
    set_up: bool = False
    vacated: bool = False

    @property
    def length(self) -> int:
        """Tokens known or being drawn."""
        return len(self.sequence.tokens) + self.draws_in_flight

    @property
    def unplanned(self) -> int:
        sequence = self.sequence
        # Nothing follows the last token of the output, so that one is never computed.
        length = len(sequence.tokens) + self.draws_in_flight
        output = length - sequence.prompt_length
        is_last = output and (output == sequence.max_tokens or output >= sequence.allowance)
        return length - self.planned - 1 if is_last else length - self.planned
