"""What an operator may set about responses."""

from dataclasses import dataclass, field
from typing import Literal, get_args

from headrace.api.flags import byte_size, count, flag, seconds

Supersede = Literal["none", "lane", "socket"]


@dataclass(frozen=True, slots=True, kw_only=True)
class ResponseSettings:
    """Each field is the flag of the same name."""

    supersede: Supersede = field(
        default="none",
        metadata={
            "choices": get_args(Supersede),
            "help": "what a new response on a socket cancels first (default: %(default)s)",
        },
    )
    store_bytes: int = flag(256 * 2**20, byte_size, "memory for ended responses, such as 64MiB")
    store_seconds: float = flag(3600.0, seconds, "time for which an unused response is kept")
    max_background: int = flag(256, count, "most background responses unfinished at once")
    ping_seconds: float = flag(20.0, seconds, "time between websocket pings")
