"""The flags of `headrace-bench`."""

import argparse
import json
import math
import os
from pathlib import Path
from typing import Any

from headrace.load_tests.summary import LatencyLimits
from headrace.load_tests.targets.remote import APIS, split_url

API_KEY_VARIABLE = "HEADRACE_BENCH_API_KEY"


def parse_flags(argv: list[str] | None) -> argparse.Namespace:
    parser = _build_parser()
    flags = parser.parse_args(argv)
    flags.api = flags.api or (split_url(flags.url)[1] if flags.url else "completions")
    flags.limits = LatencyLimits(
        flags.max_first_token, flags.max_per_token, flags.max_gap, flags.max_total
    )
    flags.fields = ({} if flags.stop_at_eos else {"ignore_eos": True}) | flags.extra
    shapes = flags.token_ids or flags.turns > 1 or flags.shared_prefix
    for is_wrong, message in (
        (flags.engine and flags.api == "websocket", "--api websocket needs a URL"),
        (flags.engine_options and not flags.engine, "--engine-options needs --engine"),
        (flags.token_ids and flags.api == "chat", "--token-ids cannot go with --api chat"),
        (flags.token_ids and flags.turns > 1, "--token-ids cannot go with --turns"),
        (flags.prompts and shapes, "--prompts takes no --token-ids, --turns or --shared-prefix"),
        (
            flags.sweep and flags.limits == LatencyLimits(),
            "--sweep needs a limit, such as --max-gap",
        ),
        (flags.good_percent > 100, "--good-percent cannot be above 100"),
    ):
        if is_wrong:
            parser.error(message)
    return flags


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="headrace-bench",
        description="Load-test an OpenAI-compatible server, or an engine in this process.",
    )

    def group(title: str) -> Any:
        add = parser.add_argument_group(title).add_argument

        def flag(name: str, kind: Any, metavar: str, meaning: str, default: object = None) -> None:
            shown = f" (default: {default})" if default else ""
            add(name, type=kind, metavar=metavar, default=default, help=meaning + shown)

        return flag, add

    target = parser.add_mutually_exclusive_group(required=True).add_argument
    target("url", nargs="?", metavar="URL", help="a server, such as http://127.0.0.1:8000/v1")
    target("--engine", metavar="MODEL", help="load this model here, in place of a URL")

    flag, add = group("target")
    add("--api", choices=APIS, help="the route to load (default: the URL's, or completions)")
    flag("--model", str, "NAME", "the model to ask for (default: the first that the server lists)")
    add(
        "--api-key",
        metavar="KEY",
        default=os.environ.get(API_KEY_VARIABLE),
        help=f"a bearer token (default: ${API_KEY_VARIABLE})",
    )
    flag(
        "--engine-options", _json_object, "JSON", 'for --engine, such as {"device": "fake:10"}', {}
    )

    flag, add = group("load")
    flag("--conversations", count, "N", "how many to send; each has --turns requests", 64)
    flag("--concurrency", count, "N", "most open at once (default: 8, or 1024 with a rate)")
    flag("--rate", _amount, "N", "Poisson arrivals, this many conversations a second")
    flag("--think", _amount, "SECONDS", "pause between a reply and the next turn", 0.0)
    flag("--warmup", count, "N", "conversations to send first and not count", 0)
    flag("--duration", _amount, "SECONDS", "cut everything off after this long", 600)
    flag("--timeout", _amount, "SECONDS", "fail a request that takes longer", 120)

    flag, add = group("prompts")
    flag("--prompts", Path, "FILE", "JSON Lines, in place of made-up prompts")
    flag("--prompt-tokens", count, "N", "new prompt tokens in each turn", 128)
    flag("--output-tokens", count, "N", "tokens in each reply", 64)
    flag("--turns", count, "N", "requests in a conversation", 1)
    flag("--shared-prefix", count, "N", "tokens that conversations begin with alike", 0)
    flag("--prefixes", count, "N", "how many different shared prefixes", 1)
    add("--token-ids", action="store_true", help="send random ids, not words, for exact lengths")
    add("--stop-at-eos", action="store_true", help="do not send ignore_eos")
    flag("--extra", _json_object, "JSON", 'fields for each request: {"temperature": 0}', {})
    flag("--seed", int, "N", "repeat prompts and arrivals; a server may then have them cached")

    flag, add = group("limits of a good request")
    flag("--max-first-token", _amount, "MS", "time to the first token")
    flag("--max-per-token", _amount, "MS", "mean time per token after the first frame")
    flag("--max-gap", _amount, "MS", "longest gap between frames")
    flag("--max-total", _amount, "MS", "time for the whole request")
    add("--sweep", action="store_true", help="find the highest rate within them, from --rate or 1")
    flag("--good-percent", _amount, "N", "share of good requests that lets a rate pass", 95)
    flag("--probe-seconds", _amount, "SECONDS", "how long a sweep tries each rate", 20)

    flag, add = group("output")
    flag("--json", Path, "FILE", "write the figures as JSON")
    flag("--plot", Path, "FILE", "draw the figures, as .png, .svg or .pdf")
    return parser


def count(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= 10**7:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to 10000000")
    return int(text)


def _amount(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")


def _json_object(text: str) -> dict[str, Any]:
    try:
        if isinstance(value := json.loads(text), dict):
            return value
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a JSON object")
