"""What the load generator asks of a target."""

from collections.abc import Awaitable, Callable

from headrace.load_tests.exchange import Exchange

Target = Callable[[Exchange], Awaitable[None]]
"""Sends the request, and records the reply up to its end. Raises `RequestFailed`."""


class RequestFailed(Exception):
    """This request is counted as an error, and the run goes on."""
