"""Command-line flags from a dataclass: a field gives the name, the type, and the help."""

import argparse
import ast
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import fields
from inspect import getsource
from itertools import pairwise
from typing import Annotated, Any

import msgspec
from msgspec import Meta, inspect

NonNegative = Annotated[int, Meta(ge=0)]
Positive = Annotated[int, Meta(ge=1)]
Seconds = Annotated[float, Meta(gt=0, le=sys.float_info.max)]

_FLAG_NAMES = {"kv_cache_bytes": "kv_cache_size", "state_cache_bytes": "state_cache_size"}


def flags_of(settings: Any, checks_itself: bool = False) -> Iterator[tuple[str, dict[str, Any]]]:
    """Arguments for argparse. A class that checks itself gets only the flags that were given."""
    meanings = _docstrings(settings)
    for field in fields(settings):
        name, meaning = _FLAG_NAMES.get(field.name, field.name), meanings[field.name]
        default = argparse.SUPPRESS if checks_itself else field.default
        arguments: dict[str, Any] = {"dest": field.name, "default": default}
        kind = inspect.type_info(field.type)
        ceiling = ""
        match kind.types[0] if isinstance(kind, inspect.UnionType) else kind:
            case inspect.BoolType() if field.default:
                name, meaning = f"no_{name}", f"do not {meaning}"
                arguments["action"] = "store_false"
            case inspect.BoolType():
                arguments["action"] = "store_true"
            case inspect.LiteralType(values):
                arguments["choices"] = values
            case inspect.FloatType():
                arguments |= {"type": float, "metavar": "SECONDS"}
            case inspect.IntType() if field.name.endswith("_bytes"):
                arguments |= {"type": byte_size, "metavar": "SIZE"}
            case inspect.IntType(le=most):
                arguments |= {"type": int, "metavar": "N"}
                ceiling = f", at most {most}" if most and not checks_itself else ""
        if "type" in arguments and not checks_itself:
            arguments["type"] = bounded(arguments["type"], field.type)
        if not isinstance(field.default, bool | None):
            meaning += f" (default: {field.default}{ceiling})"
        yield "--" + name.replace("_", "-"), arguments | {"help": meaning}


def given_fields(settings: Any, flags: argparse.Namespace) -> Any:
    """Keyword arguments for the dataclass."""
    return {each.name: getattr(flags, each.name) for each in fields(settings) if each.name in flags}


def bounded(parse: Callable[[str], float], kind: Any) -> Callable[[str], Any]:
    bounds: Any = inspect.type_info(kind)
    wanted = f"above {bounds.gt}" if bounds.ge is None else f"from {bounds.ge}"
    wanted += f" to {bounds.le}" if bounds.le and parse is not float else ""

    def read(text: str) -> Any:
        with suppress(ValueError):
            return msgspec.convert(parse(text), kind)
        noun = "number of seconds" if parse is float else "whole number"
        raise argparse.ArgumentTypeError(f"{text!r} is not a {noun} {wanted}")

    return read


def byte_size(text: str) -> int:
    """KB, MB, GB and TB are powers of 1000. KiB and a bare K are powers of 1024."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([kmgt])(ib|b)?|b)?", text.lower())
    if match is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 512MiB or 4GB")
    number, prefix, unit = match.groups()
    base = 1000 if unit == "b" else 1024
    return int(float(number) * base ** " kmgt".index(prefix or " "))


def _docstrings(settings: Any) -> dict[str, str]:
    """Each field's, as the phrase that help is made of. Python itself does not keep them."""
    meanings = {field.name: "" for field in fields(settings)}
    with suppress(OSError):  # A frozen application has no source, and must still start.
        for pair in pairwise(ast.iter_child_nodes(ast.parse(getsource(settings)).body[0])):
            match pair:
                case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                    meanings[name] = text[0].lower() + text[1:].removesuffix(".").replace("%", "%%")
    return meanings
