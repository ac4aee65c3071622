"""The source keeps its shape: imports go one way, and a class's name means one thing."""

import ast
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FOLDERS = ("async_engine", "api", "cache", "load_tests", "sampler")


def complaints_after(tmp_path, file, line):
    for folder in FOLDERS:
        ignored = shutil.ignore_patterns("*.so", "__pycache__")
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=ignored)
    with (tmp_path / file).open("a") as source:
        source.write(f"\n{line}\n")
    check = [sys.executable, ROOT / ".ci/check_imports.py", tmp_path]
    done = subprocess.run(check, capture_output=True, text=True)
    assert done.returncode == 1
    return done.stderr


@pytest.mark.parametrize(
    ("file", "line", "complaint"),
    [
        ("async_engine/text/codec.py", "import headrace.chat.prompt", "text may not import chat"),
        ("sampler/params.py", "from headrace import Delta", "sampler may not import __init__"),
        ("load_tests/cli.py", "def f(): from headrace.api import app", "may not import api"),
        ("async_engine/chat/prompt.py", "from . import conversation", "import each other"),
        ("api/wire.py", "from headrace.api.responses import run", "import each other"),
        ("async_engine/loose.py", "", "differ in: loose"),
    ],
)
def test_an_import_that_goes_the_wrong_way_is_named(tmp_path, file, line, complaint):
    assert complaint in complaints_after(tmp_path, file, line)


def test_no_two_public_classes_share_a_name():
    names = Counter(
        node.name
        for folder in FOLDERS
        for path in ROOT.glob(f"{folder}/**/*.py")
        for node in ast.parse(path.read_bytes()).body
        if isinstance(node, ast.ClassDef) and not node.name.startswith("_")
    )

    assert names["AsyncEngine"] == 1
    assert [name for name, count in names.items() if count > 1] == []
