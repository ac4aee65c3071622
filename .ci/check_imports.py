"""Check that imports go one way: api and load_tests -> async_engine -> cache and sampler.

Usage: python check_imports.py [CHECKOUT]
"""

import ast
import sys
from collections.abc import Iterator
from importlib.util import resolve_name
from pathlib import Path

ENGINE = "async_engine"
MAY_IMPORT = {
    "api": {ENGINE, "cache", "sampler"},
    "load_tests": {ENGINE, "cache", "sampler"},
    ENGINE: {"cache", "sampler"},
    "cache": set(),
    "sampler": set(),
}


def violations(root: Path) -> Iterator[str]:
    for folder, allowed in MAY_IMPORT.items():
        paths = sorted((root / folder).rglob("*.py"))
        if not paths:
            yield f"{folder}: no source found in {root}"
        for path in paths:
            relative = path.relative_to(root)
            for line, name in imports(path, package_of(relative)):
                target = folder_of(name)
                if target not in (None, folder, *allowed):
                    yield f"{relative}:{line}: {folder} may not import {target} ({name})"


def imports(path: Path, package: str) -> Iterator[tuple[int, str]]:
    """Every import by line and absolute name, those in functions and for type checkers too."""
    for node in ast.walk(ast.parse(path.read_bytes(), path)):
        if isinstance(node, ast.Import):
            yield from ((node.lineno, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from ((node.lineno, f"{module}.{alias.name}") for alias in node.names)


def package_of(source: Path) -> str:
    folders = source.parent.parts
    return ".".join(("headrace", *(folders[1:] if folders[0] == ENGINE else folders)))


def folder_of(name: str) -> str | None:
    """The folder of the checkout that holds an imported name. None for other projects."""
    match name.split("."):
        case ["headrace", folder, *_] if folder in MAY_IMPORT:
            return folder
        case ["headrace", *_]:
            return ENGINE
        case ["tests", *_]:
            return "tests"
    return None


if __name__ == "__main__":
    checkout = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).resolve().parents[1]
    if found := list(violations(checkout)):
        sys.exit("\n".join(found))
    print("Imports go one way.")
