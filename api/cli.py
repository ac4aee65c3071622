"""The `headrace` command."""

import argparse
import os
import sys
import threading
from collections.abc import Sequence

import anyio

from headrace.api.access import Access
from headrace.api.flags import from_flags
from headrace.api.limits import Limits
from headrace.api.logs import configure_logs
from headrace.api.response_settings import ResponseSettings
from headrace.api.serve import serve, within_open_file_limit
from headrace.api.serve_flags import add_serve_flags, engine_options
from headrace.api.served_model import ServedModel
from headrace.api.terminal.command import add_chat_flags, chat
from headrace.replicas.launch import Replicas

_EXIT_SECONDS = 5.0


def main(argv: Sequence[str] | None = None) -> None:
    flags = build_parser().parse_args(argv)
    sys.exit(flags.run(flags))


def _serve(flags: argparse.Namespace) -> int:
    limits = within_open_file_limit(from_flags(Limits, flags))
    responses = from_flags(ResponseSettings, flags)
    served = ServedModel(flags.model, responses, limits, flags.served_model_name)
    access, options, replicas = Access.from_flags(flags), engine_options(flags), None
    if flags.replicas or flags.ray_address is not None:
        replicas = Replicas(flags.replicas or 1, flags.ray_address)
    configure_logs()
    exit_code = anyio.run(serve, served, flags.host, flags.port, access, options, replicas)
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
    add_serve_flags(command)
    command.set_defaults(run=_serve)
    summary = "talk to a running server from the terminal"
    command = commands.add_parser("chat", help=summary, description=summary)
    add_chat_flags(command)
    command.set_defaults(run=chat)
    return parser
