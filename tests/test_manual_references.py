"""What the manual names exists: its commands parse, and its flags, targets and links are real."""

import argparse
import re
import shlex

import pytest

from headrace.load_tests.flags import parse_flags
from tests.support.manual import MANUAL, PAGES, PROGRAMS, ROOT, parser_of, program_of


@pytest.mark.parametrize("program", PROGRAMS)
def test_help_explains_every_flag(program):
    parser = parser_of(program)
    shown = parser.format_help()

    for action in parser._actions:
        meaning = (action.help or "").partition("default:")[0]
        assert len(re.findall(r"\w+", meaning)) >= 2, action
        assert action.help != argparse.SUPPRESS
        assert all(flag in shown for flag in action.option_strings)


def test_every_command_line_parses():
    lines = [line for page in MANUAL.values() for line in page.lines()]
    commands = [line for line in lines if re.match(r"headrace[ -]\w", line) or program_of(line)]

    assert {program_of(line) for line in commands} == set(PROGRAMS)
    for line in commands:
        program = program_of(line)
        arguments = ["2" if word == "N" else word for word in shlex.split(line[len(program) :])]
        if arguments in ([], ["--help"]):  # The sentence only names the program.
            continue
        # headrace-bench also checks which flags go together.
        parse = parse_flags if program == "headrace-bench" else parser_of(program).parse_args
        try:
            parse(arguments)
        except SystemExit:
            pytest.fail(f"this does not parse: {line}")


@pytest.mark.parametrize("name", MANUAL)
def test_every_flag_and_make_target_exists(name):
    ours, known = set(), set()
    for line in MANUAL[name].lines():
        flags = set(re.findall(r"(?<![\w-])--[a-z][\w-]*", line))
        if program := program_of(line):
            assert flags <= parser_of(program)._option_string_actions.keys(), line
        elif line.startswith("--"):
            ours |= flags
        else:  # Another project's command, whose flags the page may then name.
            known |= flags
        if line.startswith("make "):
            for target in (word for word in shlex.split(line)[1:] if "=" not in word):
                assert f"\n{target}:" in (ROOT / "Makefile").read_text()

    known.update(*(parser_of(program)._option_string_actions for program in PROGRAMS))
    assert not ours - known


@pytest.mark.parametrize("name", MANUAL)
def test_every_link_resolves(name):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", MANUAL[name].prose):
        file, _, anchor = link.partition("#")
        path = PAGES[name].parent / (file or name)
        assert path.exists(), link
        assert not anchor or anchor in MANUAL[path.name].anchors, link


def test_the_readme_lists_every_page():
    listed = re.findall(r"(?m)^\| \[.*?\]\(docs/(.*?)\)", MANUAL["README.md"].prose)

    assert sorted(["README.md", *listed]) == sorted(PAGES)
