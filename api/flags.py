"""Kinds of value that command-line flags take."""

import argparse
import math
import re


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
