"""Bounds the memory that all clients' requests take together, on their way in and once parsed."""

from headrace.api.errors import overloaded

ALLOWANCE_BYTES = 2**16
"""Each account has this much beside the budget, so that small requests always get in."""


class BodyBudget:
    def __init__(self, total_bytes: int) -> None:
        self.total_bytes = total_bytes
        self.used_bytes = 0


class Account:
    """What one HTTP request or one websocket holds."""

    def __init__(self, budget: BodyBudget) -> None:
        self.budget = budget
        self._size = 0

    def add(self, size: int) -> None:
        """It must leave as much free as it draws, so the largest accounts are refused first."""
        budget = self.budget
        drawn = max(0, self._size - ALLOWANCE_BYTES)
        wanted = max(0, self._size + size - ALLOWANCE_BYTES)
        others = budget.used_bytes - drawn
        if wanted > drawn and others + 2 * wanted > budget.total_bytes:
            limit = f"the server holds at most {budget.total_bytes} bytes of requests"
            raise overloaded(limit, status=503)
        budget.used_bytes = others + wanted
        self._size += size


class Claim:
    """One request's part of an account. It ends when its maker and all who share it release it."""

    def __init__(self, account: Account, size: int = 0) -> None:
        self._account = account
        self._size = 0
        self._holders = 1
        self.resize(size)

    def resize(self, size: int) -> None:
        """Growing may be refused."""
        # Or a request that is within all other limits might never get in.
        size = min(size, ALLOWANCE_BYTES + self._account.budget.total_bytes // 5)
        self._account.add(size - self._size)
        self._size = size

    def share(self) -> None:
        self._holders += 1

    def release(self) -> None:
        self._holders -= 1
        if not self._holders:
            self.resize(0)
