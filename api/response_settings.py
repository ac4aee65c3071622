"""What an operator may set about responses."""

from dataclasses import dataclass
from typing import Literal

from headrace.api.flags import NonNegative, Seconds

Supersede = Literal["none", "lane", "socket"]


@dataclass(frozen=True, slots=True, kw_only=True)
class ResponseSettings:
    """Each field is the flag of the same name."""

    supersede: Supersede = "none"
    """What a new response on a socket cancels first."""
    store_bytes: NonNegative = 256 * 2**20
    """Memory for responses that have ended, such as 64MiB."""
    store_seconds: Seconds = 3600.0
    """Time for which an unused response is kept."""
    max_background: NonNegative = 256
    """Most background responses unfinished at once."""
    ping_seconds: Seconds = 20.0
    """Time between websocket pings."""
