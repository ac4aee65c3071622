import subprocess
import sys
from dataclasses import fields

import pytest

from headrace.api.cli import build_parser
from headrace.api.flags import byte_size
from headrace.options import EngineKeywords, EngineOptions


def test_every_engine_option_has_a_flag():
    flags = (
        "--device reference --dtype float32 --revision v1 --no-overlap --context-length 64 "
        "--kv-cache-size 1MiB --max-running 2 --step-tokens 32 --threads 1 --load-format dummy "
        "--quantization int8 --speculate --trace trace.json --max-waiting 8 --step-timeout 5 "
        "--grammar-characters 99 --grammar-seconds 1"
    )
    arguments = vars(build_parser().parse_args(["serve", "model", *flags.split()]))

    options = EngineOptions(**{name: arguments[name] for name in EngineKeywords.__annotations__})

    assert all(getattr(options, field.name) != field.default for field in fields(options))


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


def test_help_does_not_import_torch():
    script = "from headrace.api.cli import main; main(['serve', '--help'])"
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-c", script], capture_output=True, text=True
    )

    imported = {line.split()[-1] for line in done.stderr.splitlines()}
    assert "--kv-cache-size" in done.stdout
    assert "aiohttp" in imported
    assert not imported & {"torch", "transformers"}
