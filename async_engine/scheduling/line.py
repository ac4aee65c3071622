"""The sequences that have no seat, and the order in which their clients get one."""

from bisect import bisect_left, insort
from collections import Counter, OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, count
from operator import attrgetter

from headrace.scheduling.sequence import TokenSequence

_RANK = attrgetter("rank")


@dataclass(eq=False, slots=True)
class Share:
    """All that one client has at one priority."""

    priority: int
    last_turn: int
    """When it last had a prompt read, or else when it came."""
    seats: int = 0
    sequences: int = 0
    resumed: OrderedDict[TokenSequence, None] = field(default_factory=OrderedDict)
    """Ready for a seat, and have had one before."""
    new: OrderedDict[TokenSequence, None] = field(default_factory=OrderedDict)
    rank: tuple[int, ...] = ()
    """Its place in the line, if any of its sequences is ready."""

    @property
    def ready(self) -> int:
        return len(self.resumed) + len(self.new)

    def __iter__(self) -> Iterator[TokenSequence]:
        return chain(self.resumed, self.new)


class WaitingLine:
    """Within a priority, the client with the fewest seats is next, and then the longest wait.

    A sequence that waits for its reader is *parked*: it is counted, but is in no share's queue.
    """

    def __init__(self) -> None:
        self.ranked: list[Share] = []
        """The shares that have a sequence ready, the next to be seated first."""
        self.resuming: dict[Share, None] = {}
        self.ready = 0
        self.by_client: Counter[int] = Counter()
        """Ready or parked."""
        self._waiting: dict[int, TokenSequence] = {}
        self._shares: dict[tuple[int, int], Share] = {}
        self._clock = count()

    def __len__(self) -> int:
        return len(self._waiting)

    def __contains__(self, key: int) -> bool:
        return key in self._waiting

    def __iter__(self) -> Iterator[TokenSequence]:
        """The ready ones, a share at a time."""
        return chain.from_iterable(self.ranked)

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
        self._rerank(share, next(self._clock))

    def note_unseated(self, sequence: TokenSequence) -> None:
        share = self.share_of(sequence)
        share.seats -= 1
        # Whoever came while it had this seat is next.
        self._rerank(share, next(self._clock))
        self._forget(sequence)

    def note_claim(self, sequence: TokenSequence) -> None:
        """It has had another preempted, so the room that this frees must go to it."""
        sequence.has_claim = True
        share = self.share_of(sequence)
        self._rerank(share, share.rank[-1])

    def note_turn(self, share: Share) -> None:
        share.last_turn = next(self._clock)

    def _set_ready(self, sequence: TokenSequence, is_ready: bool) -> None:
        share = self.share_of(sequence)
        if is_ready == (sequence in share.resumed or sequence in share.new):
            return
        if is_ready:
            (share.resumed if sequence.was_seated else share.new)[sequence] = None
        else:
            del (share.resumed if sequence in share.resumed else share.new)[sequence]
            sequence.has_claim = False
        self.ready += 1 if is_ready else -1
        self._rerank(share, share.rank[-1] if share.rank else next(self._clock))

    def _rerank(self, share: Share, since: int) -> None:
        if share.rank:
            del self.ranked[self.place_of(share)]
        if share.resumed:
            self.resuming[share] = None
        else:
            self.resuming.pop(share, None)
        share.rank = ()
        if first := next(iter(share), None):
            share.rank = share.priority, not first.has_claim, share.seats, first.seniority, since
            insort(self.ranked, share, key=_RANK)

    def _forget(self, sequence: TokenSequence) -> None:
        share = self.share_of(sequence)
        share.sequences -= 1
        if not share.sequences:
            del self._shares[sequence.priority, sequence.client]
