import argparse
import re
import subprocess
import sys
import tomllib
from dataclasses import dataclass, make_dataclass
from typing import get_type_hints
from unittest import mock

import pytest

from headrace.api.cli import build_parser
from headrace.api.flags import byte_size, flags_of, given_fields
from headrace.options import EngineKeywords, EngineOptions
from tests.support.manual import ROOT


def test_the_version_is_the_projects(capsys):
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]

    with pytest.raises(SystemExit, match=r"^0$"):
        build_parser().parse_args(["--version"])

    assert capsys.readouterr().out == f"headrace {version}\n"


def test_the_keywords_for_type_checkers_are_the_options():
    assert get_type_hints(EngineKeywords) == get_type_hints(EngineOptions)


def test_engine_flags_give_their_options_typed_values():
    flags = (
        "--device reference --dtype float32 --revision v1 --no-overlap --context-length 64 "
        "--kv-cache-size 1MiB --max-running 2 --step-tokens 32 --threads 1 --load-format dummy "
        "--quantization int8 --speculate --trace trace.json --max-waiting 8 --step-timeout 5 "
        "--grammar-characters 99 --grammar-seconds 1 --state-cache-size 2MiB"
    )
    options = given_fields(
        EngineOptions, build_parser().parse_args(["serve", "model", *flags.split()])
    )

    assert options == {
        "device": "reference",
        "dtype": "float32",
        "revision": "v1",
        "overlap": False,
        "context_length": 64,
        "kv_cache_bytes": 1 << 20,
        "state_cache_bytes": 2 << 20,
        "max_running": 2,
        "step_tokens": 32,
        "threads": 1,
        "load_format": "dummy",
        "quantization": "int8",
        "speculate": True,
        "trace": "trace.json",
        "max_waiting": 8,
        "step_timeout": 5.0,
        "grammar_characters": 99,
        "grammar_seconds": 1.0,
    }


@dataclass
class NewOptions:
    swap_bytes: int | None = None
    """Memory for sequences that were sent back."""
    patience: float = 1.5
    """How long to wait."""
    polite: bool = True
    """Say please."""


def test_a_field_is_all_that_a_flag_needs():
    parser = argparse.ArgumentParser()
    for name, arguments in flags_of(NewOptions, checks_itself=True):
        parser.add_argument(name, **arguments)

    flags = parser.parse_args(["--swap-bytes=1KiB", "--patience=2.5", "--no-polite"])

    assert NewOptions(**given_fields(NewOptions, flags)) == NewOptions(1024, 2.5, False)
    assert "how long to wait (default: 1.5)" in parser.format_help()
    assert "do not say please" in parser.format_help()


def test_help_starts_with_the_common_flags_and_ends_with_examples_that_parse(capsys):
    with pytest.raises(SystemExit):
        build_parser().parse_args(["serve", "--help"])
    *sections, examples = capsys.readouterr().out.split("\n\n")

    groups = [re.findall(r"(?m)^  (--[\w-]+)", section) for section in sections]
    first = next(filter(None, groups))
    assert {"--host", "--port", "--api-key", "--device"} <= set(first)
    assert len(first) <= 10
    commands = re.findall(r"headrace (serve .*)", examples)
    assert len(commands) >= 3
    for command in commands:
        EngineOptions(**given_fields(EngineOptions, build_parser().parse_args(command.split())))


def test_the_default_is_loopback_and_the_engines_own_options():
    arguments = vars(build_parser().parse_args(["serve", "model"]))

    assert arguments["host"] == "127.0.0.1"
    assert not arguments.keys() & EngineKeywords.__annotations__


@pytest.mark.parametrize(
    ("text", "size"),
    [("4096", 4096), ("512MiB", 512 << 20), ("1.5 gb", 1_500_000_000), ("2G", 2 << 30)],
)
def test_sizes_take_units(text, size):
    assert byte_size(text) == size


@pytest.mark.parametrize("flag", ["--kv-cache-size=lots", "--port=70000"])
def test_a_bad_flag_is_named(flag, capsys):
    with pytest.raises(SystemExit):
        build_parser().parse_args(["serve", "model", flag])
    assert f"argument {flag.partition('=')[0]}:" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flag", "complaint"),
    [
        ("--port=x", "'x' is not a whole number from 0 to 65535"),
        ("--max-choices=1.5", "'1.5' is not a whole number from 1\n"),
        ("--idle-seconds=inf", "'inf' is not a number of seconds above 0\n"),
    ],
)
def test_a_bad_number_is_answered_with_the_range(flag, complaint, capsys):
    with pytest.raises(SystemExit):
        build_parser().parse_args(["serve", "model", flag])
    assert complaint in capsys.readouterr().err


def test_flags_work_where_there_is_no_source_to_take_help_from():
    options = make_dataclass("Frozen", [("patience", float, 1.5)])

    with mock.patch("headrace.api.flags.getsource", side_effect=OSError):
        [(name, arguments)] = flags_of(options, checks_itself=True)

    assert (name, arguments["type"]) == ("--patience", float)


def test_help_does_not_import_torch():
    script = "from headrace.api.cli import main; main(['serve', '--help'])"
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-c", script], capture_output=True, text=True
    )

    imported = {line.split()[-1] for line in done.stderr.splitlines()}
    assert "--kv-cache-size" in done.stdout
    assert "aiohttp" in imported
    assert not imported & {"torch", "transformers"}
