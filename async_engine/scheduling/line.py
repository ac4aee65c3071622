"""The sequences that have no seat, and the order in which their clients get one."""

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, count
from operator import attrgetter

from headrace.scheduling.sequence import TokenSequence

# Prompts that begin alike, such as a request's choices, count as one turn up to this many.
MOST_IN_A_TURN = 16
# With more clients in the line, what one leaves in the cache may be gone by its next turn.
CROWD = 2

_RANK = attrgetter("rank")
_AGE = attrgetter("seniority", "key")


@dataclass(eq=False, slots=True)
class Share:
    """All that one client has at one priority."""

    priority: int
    last_turn: int
    """When it last had a prompt read, or else when it came."""
    seats: int = 0
    sequences: int = 0
    ready: list[TokenSequence] = field(default_factory=list)
    """Those that wait for a seat alone, the oldest first."""
    rank: tuple[int, ...] = ()
    """Its place in the line, if any is ready."""
    followers: int = 0
    """How many have followed the first of its current turn."""


class WaitingLine:
    """Within a priority, the client with the fewest seats is next, and then the longest wait.

    A sequence that waits for its reader is *parked*: it is counted, but is in no share's queue.
    """

    def __init__(self) -> None:
        self.ranked: list[Share] = []
        """The shares that have a sequence ready, the next to be seated first."""
        self.resuming: list[Share] = []
        """Those of them whose next sequence may take a seat back, in the same order."""
        self.by_client: Counter[int] = Counter()
        """Ready or parked."""
        self._waiting: dict[int, TokenSequence] = {}
        self._ready: set[TokenSequence] = set()
        self._shares: dict[tuple[int, int], Share] = {}
        self._clock = count()

    def __len__(self) -> int:
        return len(self._waiting)

    def __contains__(self, key: int) -> bool:
        return key in self._waiting

    def __iter__(self) -> Iterator[TokenSequence]:
        """The ready ones, a share at a time."""
        return chain.from_iterable(share.ready for share in self.ranked)

    @property
    def ready(self) -> int:
        return len(self._ready)

    @property
    def is_crowded(self) -> bool:
        return len(self.ranked) > CROWD

    def share_of(self, sequence: TokenSequence) -> Share:
        return self._shares[sequence.priority, sequence.client]

    def place_of(self, share: Share) -> int:
        return bisect_left(self.ranked, share.rank, key=_RANK)

    def add(self, sequence: TokenSequence) -> None:
        """A new sequence, or a seated one that is about to lose its seat."""
        if not (share := self._shares.get(owner := (sequence.priority, sequence.client))):
            share = self._shares[owner] = Share(sequence.priority, next(self._clock))
        share.sequences += 1
        self._waiting[sequence.key] = sequence
        self.by_client[sequence.client] += 1
        self.reconsider(sequence)

    def discard(self, key: int) -> None:
        if sequence := self._waiting.pop(key, None):
            self.by_client[sequence.client] -= 1
            if not self.by_client[sequence.client]:
                del self.by_client[sequence.client]
            self._set_ready(sequence, False)
            self._forget(sequence)

    def reconsider(self, sequence: TokenSequence) -> None:
        if sequence.key in self._waiting:
            self._set_ready(sequence, not sequence.is_held)

    def note_seated(self, sequence: TokenSequence) -> None:
        share = self.share_of(sequence)
        share.sequences += 1
        share.seats += 1
        self.discard(sequence.key)
        if self._keeps_turn(share, sequence):
            share.ready[0].has_claim = True
            share.followers += 1
        else:
            share.followers = 0
        self._rerank(share, next(self._clock))

    def note_unseated(self, sequence: TokenSequence) -> None:
        share = self.share_of(sequence)
        share.seats -= 1
        # Whoever came while it had this seat is next.
        self._rerank(share, next(self._clock))
        self._forget(sequence)

    def note_claim(self, sequence: TokenSequence) -> None:
        """The next room that comes free must go to it."""
        sequence.has_claim = True
        share = self.share_of(sequence)
        self._rerank(share, share.rank[-1])

    def note_turn(self, share: Share) -> None:
        share.last_turn = next(self._clock)

    def _keeps_turn(self, share: Share, seated: TokenSequence) -> bool:
        """Whether its next sequence follows at once, while what the two share is in the cache."""
        # A client that held a seat already is getting enough of them to keep its prefix there.
        if (share.seats > 1 and not share.followers) or share.followers + 1 == MOST_IN_A_TURN:
            return False
        return self.is_crowded and bool(share.ready) and share.ready[0].begins_like(seated)

    def _set_ready(self, sequence: TokenSequence, is_ready: bool) -> None:
        share = self.share_of(sequence)
        if is_ready == (sequence in self._ready):
            return
        if is_ready:
            self._ready.add(sequence)
            insort(share.ready, sequence, key=_AGE)
        else:
            self._ready.remove(sequence)
            del share.ready[bisect_left(share.ready, _AGE(sequence), key=_AGE)]
            sequence.has_claim = False
        self._rerank(share, share.rank[-1] if share.rank else next(self._clock))

    def _rerank(self, share: Share, since: int) -> None:
        for shares in (self.ranked, self.resuming) if share.rank else ():
            place = bisect_left(shares, share.rank, key=_RANK)
            if share in shares[place : place + 1]:
                del shares[place]
        share.rank = ()
        if share.ready:
            first = share.ready[0]
            # A claim goes before any number of seats, and a reply's before the others.
            seats = -1 - first.may_reclaim if first.has_claim else share.seats
            share.rank = share.priority, seats, first.seniority, since
            insort(self.ranked, share, key=_RANK)
            if first.may_reclaim:
                insort(self.resuming, share, key=_RANK)

    def _forget(self, sequence: TokenSequence) -> None:
        share = self.share_of(sequence)
        share.sequences -= 1
        if not share.sequences:
            del self._shares[sequence.priority, sequence.client]
