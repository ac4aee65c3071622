"""Bounds the memory that all clients' requests take together, on their way in and once parsed."""

import gc
import math
import time
from collections import deque

from headrace.api.errors import overloaded

ALLOWANCE_BYTES = 2**16
"""Each account has this much beside the budget, so that small requests always get in."""

_SECONDS_BETWEEN_COLLECTIONS = 60


class BodyBudget:
    def __init__(self, total_bytes: int) -> None:
        self.total_bytes = total_bytes
        self.dropped: deque[tuple[Account, int]] = deque()
        """What freed claims held. Any thread may free one, and only the loop does the sums."""
        self._used_bytes = 0
        self._collected_at = -math.inf

    @property
    def used_bytes(self) -> int:
        while self.dropped:
            account, size = self.dropped.popleft()
            self._add(account, -size)
        return self._used_bytes

    def charge(self, account: "Account", size: int) -> None:
        """An account must leave as much free as it takes, so the largest are refused first."""
        if not self._has_room(account, size) and not self._collecting_helps(account, size):
            limit = f"the server holds at most {self.total_bytes} bytes of requests"
            raise overloaded(limit, status=503)
        self._add(account, size)

    def _has_room(self, account: "Account", size: int) -> bool:
        others = self.used_bytes - _drawn(account.size)
        wanted = _drawn(account.size + size)
        return size <= 0 or not wanted or others + 2 * wanted <= self.total_bytes

    def _collecting_helps(self, account: "Account", size: int) -> bool:
        """Full collections are rare here, and a request in a cycle would keep its claim."""
        if time.monotonic() < self._collected_at + _SECONDS_BETWEEN_COLLECTIONS:
            return False
        self._collected_at = time.monotonic()
        gc.collect()
        return self._has_room(account, size)

    def _add(self, account: "Account", size: int) -> None:
        self._used_bytes += _drawn(account.size + size) - _drawn(account.size)
        account.size += size


class Account:
    """What one HTTP request or one websocket holds."""

    def __init__(self, budget: BodyBudget) -> None:
        self.budget = budget
        self.size = 0


class Claim:
    """Lasts as long as it is referred to, so it is kept with the data that it stands for."""

    def __init__(self, account: Account, size: int = 0) -> None:
        self._account = account
        self._size = 0
        self.resize(size)

    def resize(self, size: int) -> None:
        """Growing may be refused."""
        budget = self._account.budget
        # Or a request that is within all other limits might never get in.
        size = min(size, ALLOWANCE_BYTES + budget.total_bytes // 5)
        budget.charge(self._account, size - self._size)
        self._size = size

    def __del__(self) -> None:
        self._account.budget.dropped.append((self._account, self._size))


def _drawn(size: int) -> int:
    return max(0, size - ALLOWANCE_BYTES)
