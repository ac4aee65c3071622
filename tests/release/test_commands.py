"""The released commands still take the command lines that they took."""

import runpy
import sys
import tomllib
from pkgutil import resolve_name

import pytest

from headrace import LoadError
from tests.release.surface import COMMANDS
from tests.support.manual import ROOT, parser_of

PROGRAMS = COMMANDS["programs"]
FLAGS = {(name, flag): it for name in PROGRAMS for flag, it in PROGRAMS[name]["flags"].items()}
VARIABLES = {place: flag["variable"] for place, flag in FLAGS.items() if "variable" in flag}

# A parser reads the environment as it is built, so a cached one will not do.
new_parser = parser_of.__wrapped__


@pytest.fixture(autouse=True)
def without_variables(monkeypatch):
    for variable in VARIABLES.values():
        monkeypatch.delenv(variable, raising=False)


def setting(program, flag, *words):
    """What the flag is set to, by the program's arguments and these words."""
    parser = new_parser(program)
    # `--engine` stands in place of the URL.
    arguments = () if "--engine" in words else PROGRAMS[program]["arguments"].values()
    # By its whole name, as argparse would also take it for the start of a longer one.
    action = parser._option_string_actions[flag]
    return getattr(parser.parse_args([*arguments, *words]), action.dest, None)


@pytest.mark.parametrize("script", COMMANDS["scripts"])
def test_a_console_script_is_declared_and_starts(script, monkeypatch, capsys):
    scripts = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]
    monkeypatch.setattr(sys, "argv", [script, "--help"])
    # `headrace-bench` would raise the limit of the process that runs the tests.
    monkeypatch.setattr("resource.setrlimit", lambda *_: None)
    with pytest.raises(SystemExit, match=r"^0$"):
        resolve_name(scripts[script])()
    assert f"usage: {script} " in capsys.readouterr().out


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_program_needs_only_its_arguments_in_their_order(program):
    arguments = PROGRAMS[program]["arguments"]
    parsed = new_parser(program).parse_args([*arguments.values()])
    assert {name: str(getattr(parsed, name)) for name in arguments} == arguments


@pytest.mark.parametrize(("program", "flag"), FLAGS)
def test_a_flag_keeps_its_default_and_takes_its_values(program, flag):
    released, unset = FLAGS[program, flag], setting(program, flag)
    if parts := released.get("default_includes"):
        assert set(parts) <= set(unset)
    else:
        assert unset == released.get("default")

    if released.get("switch"):
        assert setting(program, flag, flag) != unset
        return
    for value in released.get("choices") or [str(released.get("example", unset))]:
        assert setting(program, flag, flag, value) is not None
    if released.get("repeats"):
        assert setting(program, flag, flag, value, flag, value) == [value, value]


@pytest.mark.parametrize(("program", "flag"), VARIABLES)
def test_a_variable_stands_in_for_its_flag(program, flag, monkeypatch):
    monkeypatch.setenv(VARIABLES[program, flag], "variable")
    assert setting(program, flag) == "variable"
    assert setting(program, flag, flag, "flag") == "flag"


def test_the_gpu_benchmark_starts(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    monkeypatch.setattr(sys, "argv", ["gpu"])
    with pytest.raises(SystemExit, match="needs a GPU"):
        runpy.run_module("headrace.load_tests.gpu", run_name="__main__")


@pytest.mark.filterwarnings("ignore:.*found in sys.modules:RuntimeWarning")
def test_the_perplexity_command_takes_a_model(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "argv", ["perplexity", str(tmp_path)])
    with pytest.raises(LoadError, match=tmp_path.name):
        runpy.run_module("headrace.load_tests.perplexity", run_name="__main__")
