"""Command-line flags: the kinds of value they take, and dataclasses whose fields are flags."""

import argparse
import math
import re
from collections.abc import Callable
from dataclasses import field, fields
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

T = TypeVar("T", bound="DataclassInstance")


def flag(
    default: float,
    kind: Callable[[str], float],
    meaning: str,
    least: float = 0,
    most: float = math.inf,
) -> Any:
    """A dataclass field for a number, with its arguments for argparse."""

    def within(text: str) -> float:
        if (value := kind(text)) < least:
            raise argparse.ArgumentTypeError(f"{text} is below the least, {least}")
        if value > most:
            raise argparse.ArgumentTypeError(f"{text} is above the most, {most}")
        return value

    metavar = "SIZE" if kind is byte_size else "N" if kind is count else "SECONDS"
    ceiling = "" if most == math.inf else f", at most {most}"
    shown = f"{meaning} (default: %(default)s{ceiling})"
    return field(default=default, metadata={"type": within, "metavar": metavar, "help": shown})


def add_flags(group: "argparse._ArgumentGroup", settings: "type[DataclassInstance]") -> None:
    for each in fields(settings):
        name = "--" + each.name.replace("_", "-")
        group.add_argument(name, default=each.default, **each.metadata)


def from_flags(settings: type[T], flags: argparse.Namespace) -> T:
    return settings(**{each.name: getattr(flags, each.name) for each in fields(settings)})


def port_number(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"{text!r} is not a port from 0 to 65535")
    return int(text)


def byte_size(text: str) -> int:
    """KB, MB, GB and TB are powers of 1000. KiB and a bare K are powers of 1024."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([kmgt])(ib|b)?|b)?", text.lower())
    if match is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 512MiB or 4GB")
    number, prefix, unit = match.groups()
    base = 1000 if unit == "b" else 1024
    return int(float(number) * base ** " kmgt".index(prefix or " "))


def count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)


def positive_count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a count of 1 or more")
    return int(text)


def seconds(text: str) -> float:
    if not (value := seconds_or_zero(text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds above 0")
    return value


def seconds_or_zero(text: str) -> float:
    try:
        if 0 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds")
