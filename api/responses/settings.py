"""What an operator may set about responses."""

import argparse
from dataclasses import dataclass, fields
from typing import Literal, Self, get_args

from headrace.api.flags import byte_size, count, seconds

Supersede = Literal["none", "lane", "socket"]


@dataclass(frozen=True, slots=True, kw_only=True)
class ResponseSettings:
    supersede: Supersede = "none"
    store_bytes: int = 256 * 2**20
    store_seconds: float = 3600.0
    max_background: int = 256
    ping_seconds: float = 20.0

    @classmethod
    def add_flags(cls, parser: argparse.ArgumentParser) -> None:
        defaults = cls()
        group = parser.add_argument_group("responses")
        group.add_argument(
            "--supersede",
            choices=get_args(Supersede),
            default=defaults.supersede,
            help="what a new response on a socket cancels first (default: %(default)s)",
        )
        for name, kind, meaning in (
            ("store_bytes", byte_size, "memory for ended responses, in bytes or such as 64MiB"),
            ("store_seconds", seconds, "seconds for which an unused response is kept"),
            ("max_background", count, "most background responses unfinished at once"),
            ("ping_seconds", seconds, "seconds between websocket pings"),
        ):
            group.add_argument(
                "--" + name.replace("_", "-"),
                type=kind,
                default=getattr(defaults, name),
                metavar="N",
                help=f"{meaning} (default: %(default)s)",
            )

    @classmethod
    def from_flags(cls, flags: argparse.Namespace) -> Self:
        return cls(**{field.name: getattr(flags, field.name) for field in fields(cls)})
