"""What releases have promised. The TOML files beside this one are added to, and never cut."""

import tomllib
from pathlib import Path


def _read(name):
    return tomllib.loads(Path(__file__).with_name(f"{name}.toml").read_text())


PYTHON, COMMANDS, WIRE = map(_read, ("python", "commands", "wire"))
