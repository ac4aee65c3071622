"""Visits streams in turns, so that however many there are, the stages keep their turns too."""

from collections import deque
from collections.abc import Callable

from headrace.scheduling.plan import Gains
from headrace.scheduling.sequence import TokenSequence

# A step needs about five turns of the loop, and each visit adds 40 µs of a reader's work to a turn.
VISITS_PER_TURN = 4


class Waker:
    """If the host falls behind, a visit finds a run of tokens, which costs little more than one."""

    def __init__(self) -> None:
        self.receivers: dict[TokenSequence, Callable[[], None]] = {}
        """Each takes what its sequence has gained, and wakes its reader."""
        self._urgent: deque[TokenSequence] = deque()
        self._round: deque[TokenSequence] = deque()
        self._next_round: dict[TokenSequence, None] = {}

    @property
    def has_work(self) -> bool:
        return bool(self._urgent or self._round or self._next_round)

    def note(self, gains: Gains) -> None:
        self._urgent += gains.urgent
        self._next_round |= dict.fromkeys(gains.others)

    def visit_some(self) -> None:
        if not self._round:
            self._round.extend(self._next_round)
            self._next_round.clear()
        # Each queue has a share of its own, so that neither can starve the other.
        for queue in (self._urgent, self._round):
            for _ in range(min(VISITS_PER_TURN, len(queue))):
                if receiver := self.receivers.get(queue.popleft()):
                    receiver()
