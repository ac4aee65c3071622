"""The flags of `headrace serve`, in the order that its help shows them."""

import argparse
from dataclasses import Field, fields
from typing import Any, cast

from msgspec import inspect

from headrace.api.access import Access, add_key_flag
from headrace.api.flags import add_flags, byte_size, port_number, positive_count
from headrace.api.limits import Limits
from headrace.api.response_settings import ResponseSettings
from headrace.options import EngineKeywords, EngineOptions

_COMMON_OPTIONS = ("device", "quantization", "context_length", "kv_cache_bytes", "max_running")
_EXAMPLES = """\
examples:
  Serve a model to this machine, on port 8000:
    headrace serve HuggingFaceTB/SmolLM2-360M-Instruct
  Serve a folder faster and in less memory, with rounded weights:
    headrace serve ./my-model --quantization int8 --context-length 4096
  Serve other machines too, if they present a key:
    HEADRACE_API_KEY=secret headrace serve ./my-model --host 0.0.0.0
"""


def add_serve_flags(command: argparse.ArgumentParser) -> None:
    command.usage, command.epilog = "%(prog)s MODEL [options]", _EXAMPLES
    command.formatter_class = argparse.RawDescriptionHelpFormatter
    command.add_argument(
        "model", metavar="MODEL", help="a Hugging Face Hub name, or a folder of safetensors"
    )
    group = command.add_argument_group
    common, engine = group("common options"), group("tuning the engine")
    _add_server_flags(common)
    for option in fields(EngineOptions):
        _add_engine_flag(common if option.name in _COMMON_OPTIONS else engine, option)
    Access.add_flags(group("browsers and proxies"))
    add_flags(group("the Responses API"), ResponseSettings)
    add_flags(group("limits on clients"), Limits)
    _add_replica_flags(group("replicas, which need the extra [ray]"))


def engine_options(flags: argparse.Namespace) -> EngineKeywords:
    given = (option.name for option in fields(EngineOptions) if option.name in flags)
    return cast(EngineKeywords, {name: getattr(flags, name) for name in given})


def _add_server_flags(group: "argparse._ArgumentGroup") -> None:
    flag = group.add_argument
    flag("--host", default="127.0.0.1", help="address to listen on (default: %(default)s)")
    flag(
        "--port",
        type=port_number,
        default=8000,
        help="port to listen on; 0 picks a free one and logs it (default: %(default)s)",
    )
    add_key_flag(group, "the key that clients must present")
    flag("--served-model-name", metavar="NAME", help="the name clients use (default: MODEL)")


def _add_engine_flag(group: "argparse._ArgumentGroup", option: Field[Any]) -> None:
    """One that is not given is not passed on, and `EngineOptions` checks one that is."""
    name, arguments = option.name.replace("_", "-"), dict(option.metadata)
    kind = inspect.type_info(option.type)
    match kind.types[0] if isinstance(kind, inspect.UnionType) else kind:
        case inspect.BoolType() if option.default:
            name = f"no-{name}"
            arguments = {"action": "store_false", "help": f"do not {arguments['help']}"}
        case inspect.BoolType():
            arguments = {"action": "store_true", "help": arguments["help"]}
        case inspect.LiteralType(values):
            arguments["choices"] = values
        case inspect.IntType() if name.endswith("-bytes"):
            name, arguments["type"] = name.replace("-bytes", "-size"), byte_size
        case inspect.IntType():
            arguments["type"] = int
        case inspect.FloatType():
            arguments["type"] = float
    if not isinstance(option.default, bool | None):
        arguments["help"] += f" (default: {option.default})"
    group.add_argument(f"--{name}", dest=option.name, default=argparse.SUPPRESS, **arguments)


def _add_replica_flags(group: "argparse._ArgumentGroup") -> None:
    flag = group.add_argument
    flag(
        "--replicas",
        type=positive_count,
        metavar="N",
        help="run N engines on Ray Serve, each with a GPU or a share of the cores; "
        "the engine flags apply to each (default: one engine, in this process)",
    )
    flag(
        "--ray-address",
        metavar="HOST:PORT",
        help="run the replicas on this Ray cluster, or with auto on the one that this machine "
        "is part of (default: start a Ray on loopback)",
    )
