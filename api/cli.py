"""The `headrace` command."""

import argparse
import os
import sys
import threading
from collections.abc import Sequence
from typing import cast, get_args

import anyio

from headrace.api.access import Access
from headrace.api.flags import byte_size, port_number
from headrace.api.limits import Limits
from headrace.api.logs import configure_logs
from headrace.api.responses.settings import ResponseSettings
from headrace.api.serve import serve, within_open_file_limit
from headrace.api.served_model import ServedModel
from headrace.api.terminal.command import add_chat_flags, chat
from headrace.options import Dtype, EngineKeywords, LoadFormat
from headrace.replicas.launch import Replicas

_EXIT_SECONDS = 5.0


def main(argv: Sequence[str] | None = None) -> None:
    flags = build_parser().parse_args(argv)
    sys.exit(flags.run(flags))


def _serve(flags: argparse.Namespace) -> int:
    limits = within_open_file_limit(Limits.from_flags(flags))
    name = flags.served_model_name or flags.model
    served = ServedModel(name, ResponseSettings.from_flags(flags), limits)
    options = {key: getattr(flags, key) for key in EngineKeywords.__annotations__ if key in flags}
    configure_logs()
    access, replicas = Access.from_flags(flags), Replicas.from_flags(flags)
    exit_code = anyio.run(
        serve,
        flags.model,
        served,
        flags.host,
        flags.port,
        access,
        cast(EngineKeywords, options),
        replicas,
    )
    # Python waits for its worker threads before it exits, and one may never return.
    last_resort = threading.Timer(_EXIT_SECONDS, os._exit, [exit_code])
    last_resort.daemon = True
    last_resort.start()
    return exit_code


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="headrace", description="An async streaming engine for language models."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    summary = "serve a model over OpenAI's HTTP and websocket APIs"
    command = commands.add_parser("serve", help=summary, description=summary)
    _add_server_flags(command)
    _add_engine_flags(command)
    Replicas.add_flags(command)
    Access.add_flags(command)
    Limits.add_flags(command)
    ResponseSettings.add_flags(command)
    command.set_defaults(run=_serve)
    summary = "talk to a running server from the terminal"
    command = commands.add_parser("chat", help=summary, description=summary)
    add_chat_flags(command)
    command.set_defaults(run=chat)
    return parser


def _add_server_flags(command: argparse.ArgumentParser) -> None:
    flag = command.add_argument
    flag("model", metavar="MODEL", help="a Hugging Face Hub name, or a folder of safetensors")
    flag("--host", default="127.0.0.1", help="address to listen on (default: %(default)s)")
    flag(
        "--port",
        type=port_number,
        default=8000,
        help="port to listen on; 0 picks a free one and logs it (default: %(default)s)",
    )
    flag("--served-model-name", metavar="NAME", help="the name clients use (default: MODEL)")


def _add_engine_flags(command: argparse.ArgumentParser) -> None:
    # A flag that is not given is not passed on, so the defaults live in EngineOptions alone.
    flag = command.add_argument_group("engine", argument_default=argparse.SUPPRESS).add_argument
    flag(
        "--device",
        help="auto (the default), cuda, cuda:N, cpu (native kernels), reference (plain torch), "
        "or fake:MILLISECONDS, which makes up tokens at that pace for load tests",
    )
    flag(
        "--dtype",
        choices=get_args(Dtype),
        help="type of the weights and the KV cache; the native CPU kernels take bfloat16 alone "
        "(default: auto)",
    )
    flag(
        "--quantization",
        choices=["int8"],
        help="round the weights as they are loaded, for the native CPU kernels",
    )
    flag("--revision", help="a branch, tag or commit of a Hub model")
    flag(
        "--load-format",
        choices=get_args(LoadFormat),
        help="dummy makes random weights from config.json alone, for benchmarks; "
        "it has no tokenizer, so prompts must be token ids (default: safetensors)",
    )
    flag(
        "--no-overlap",
        dest="overlap",
        action="store_false",
        help="keep one step in flight instead of two; the tokens are the same",
    )
    flag(
        "--speculate",
        action="store_true",
        help="guess tokens from the request's own text while few streams run; no token changes",
    )
    flag("--trace", metavar="FILE", help="on exit, write a timeline of the stages for Perfetto")
    flag(
        "--context-length",
        type=int,
        metavar="TOKENS",
        help="most tokens in a prompt and its output together (default: the model's own)",
    )
    flag(
        "--kv-cache-size",
        dest="kv_cache_bytes",
        type=byte_size,
        metavar="SIZE",
        help="size of the KV pool, such as 512MiB or 4GB (default: follows the memory available)",
    )
    flag(
        "--max-running",
        type=int,
        metavar="N",
        help="most sequences generating at once; the rest wait (default: CPU 128, GPU 256)",
    )
    flag(
        "--max-waiting",
        type=int,
        metavar="N",
        help="most sequences queued; more are refused as overload (default: 16384)",
    )
    flag(
        "--step-timeout",
        type=float,
        metavar="SECONDS",
        help="a step that takes longer fails the engine (default: 600)",
    )
    flag(
        "--grammar-characters",
        type=int,
        metavar="N",
        help="longest schema, regex or set of tools that is enforced (default: 1048576)",
    )
    flag(
        "--grammar-seconds",
        type=float,
        metavar="SECONDS",
        help="CPU time that compiling one of those may take (default: 3)",
    )
    flag(
        "--step-tokens",
        type=int,
        metavar="TOKENS",
        help="most tokens computed in one step; longer prompts are read in chunks "
        "(default: CPU 256, GPU 4096)",
    )
    flag(
        "--threads",
        type=int,
        metavar="N",
        help="threads of the native CPU kernels (default: one for each core this process may use)",
    )
