"""The flags of `headrace chat`, and its loop of prompt and reply."""

import argparse
import importlib
import io
import re
import signal
import sys
from contextlib import suppress

import anyio

from headrace.api.access import add_key_flag
from headrace.api.terminal.screen import Screen
from headrace.api.terminal.session import ChatError, ChatSession


def add_chat_flags(command: argparse.ArgumentParser) -> None:
    flag = command.add_argument
    flag(
        "--url",
        type=server_url,
        default="http://127.0.0.1:8000",
        help="where `headrace serve` is listening (default: %(default)s)",
    )
    add_key_flag(command, "the server's key")
    flag("--system", metavar="TEXT", help="the system message")
    flag("--temperature", type=float, help="0 is greedy (default: the model's own)")
    flag("--max-tokens", type=int, metavar="N", help="most tokens in one reply")


def server_url(text: str) -> str:
    """The server's root, from any URL that another client would be given."""
    match = re.fullmatch(r"(?:(?:http|ws)(s?)://)?([^/].*?)(?:/v1(?:/responses)?)?/?", text)
    if match is None or "://" in match[2]:
        raise argparse.ArgumentTypeError(f"{text!r} is not a URL such as http://127.0.0.1:8000")
    return f"http{match[1] or ''}://{match[2]}"


def chat(flags: argparse.Namespace) -> int:
    """Talk until the input ends, and return the exit code: 1 if any turn failed."""
    settings = {
        "instructions": flags.system,
        "temperature": flags.temperature,
        "max_output_tokens": flags.max_tokens,
        "truncation": "auto",
    }
    screen = Screen()
    session = ChatSession(flags.url, settings, screen, flags.api_key)
    try:
        model = anyio.run(session.model_name)
    except ChatError as error:
        screen.note(f"error: {error}")
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    _prepare_streams()
    screen.note(f"Talking to {model}. Ctrl-C interrupts a reply, Ctrl-D leaves.")
    return _talk(session, screen)


def _prepare_streams() -> None:
    for stream in (sys.stdin, sys.stdout):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    if sys.stdin.isatty():
        # Once it is imported, `input` has line editing and history.
        with suppress(ImportError):
            importlib.import_module("readline")


def _talk(session: ChatSession, screen: Screen) -> int:
    # A shell starts its background jobs with SIGINT ignored, and their children inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    exit_code = 0
    prompt = "> " if sys.stdin.isatty() and sys.stdout.isatty() else ""
    while True:
        try:
            if (line := input(prompt)).strip():
                exit_code |= anyio.run(_take_turn, session, screen, line)
        except KeyboardInterrupt:
            screen.note("\n[Ctrl-D leaves]")
        except EOFError:
            if prompt:
                print()
            return exit_code


async def _take_turn(session: ChatSession, screen: Screen, line: str) -> int:
    exit_code = 0

    async def watch() -> None:
        await anext(interrupts)
        await session.interrupt()
        # A second one is for a server that does not answer the first.
        await anext(interrupts)
        screen.note("[abandoned]")
        tasks.cancel_scope.cancel()

    with anyio.open_signal_receiver(signal.SIGINT) as interrupts:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(watch)
            try:
                await session.say(line)
            except ChatError as error:
                screen.note(f"error: {error}")
                exit_code = 1
            except BrokenPipeError:
                # Whatever was reading the answers has left. Python ignores the signal that says so.
                signal.signal(signal.SIGPIPE, signal.SIG_DFL)
                signal.raise_signal(signal.SIGPIPE)
            tasks.cancel_scope.cancel()
        screen.end_line()
    return exit_code
