"""What the manual names exists, what exists is in the manual, and each page opens as it should."""

import argparse
import re
import shlex
from dataclasses import fields

import pytest

from headrace import Chat, SamplingParams
from headrace.load_tests.flags import parse_flags
from headrace.options import EngineOptions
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


def test_the_readme_links_first_to_getting_started():
    assert re.search(r"\]\((.*?)\)", MANUAL["README.md"].prose)[1] == "docs/getting-started.md"


@pytest.mark.parametrize(
    ("heading", "kind", "others"),
    [
        ("Option", EngineOptions, {"on_progress"}),
        ("Parameter", SamplingParams, set()),
        ("Field of a chat", Chat, set()),
    ],
    ids=["EngineOptions", "SamplingParams", "Chat"],
)
def test_embedding_documents_exactly_the_fields_that_exist(heading, kind, others):
    documented = MANUAL["embedding.md"].table(heading).names()

    assert documented == {field.name for field in fields(kind)} | others


@pytest.mark.parametrize("name", [name for name in MANUAL if name != "README.md"])
def test_a_page_opens_with_prose_and_shows_an_example_before_any_table(name):
    page = MANUAL[name]
    first_paragraph = page.opening().partition("\n\n")[0]

    assert first_paragraph.endswith((".", ":"))
    assert not first_paragraph.startswith(("|", "- ", "!["))
    assert page.blocks_before_any_table()


@pytest.mark.parametrize("name", MANUAL)
def test_every_column_has_a_heading(name):
    assert [table.headings for table in MANUAL[name].tables if not all(table.headings)] == []


def test_every_path_in_the_source_that_the_manual_names_exists():
    folders = r"(?:\.ci|api|async_engine|cache|load_tests|sampler|tests)"
    paths = {
        path for page in MANUAL.values() for path in re.findall(rf"`({folders}/\S*)`", page.prose)
    }

    assert "async_engine/pipeline.py" in paths
    assert [path for path in paths if not (ROOT / path).exists()] == []
