"""Installs the checkout into a folder, with no network, beside the packages this Python has.

python .ci/offline_install.py TARGET WHEELS
"""

import importlib.metadata
import os
import re
import shutil
import signal
import subprocess
import sys
import tomllib
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).parent.parent
TEST_PACKAGES = ["hypothesis", "pytest", "scipy"]
# Two such runs leave most of `make gpu-report`'s time to its rows.
PIP_SECONDS = 90


def is_installed(name: str, search_path: list[str]) -> bool:
    return any(importlib.metadata.distributions(name=name, path=search_path))


def install(target: Path, *packages: Path) -> None:
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--quiet", "--target", str(target)]
    pip += ["--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check"]
    # The CPU's kernels are optional, and would take a minute to compile.
    no_compiler = os.environ | {"CC": "false", "CXX": "false"}
    process = subprocess.Popen([*pip, *packages], env=no_compiler, start_new_session=True)
    try:
        if process.wait(PIP_SECONDS):
            sys.exit(f"pip could not install into {target}.")
    except subprocess.TimeoutExpired:
        sys.exit(f"pip did not finish in {PIP_SECONDS} seconds.")
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def main(target: Path, wheels: Path) -> None:
    shutil.rmtree(target, ignore_errors=True)
    absent = [w for w in wheels.glob("*.whl") if not is_installed(w.name.split("-")[0], sys.path)]
    if absent:
        install(target, *absent)

    requirements = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    names = [re.split(r"[^\w-]", requirement)[0] for requirement in requirements] + TEST_PACKAGES
    if missing := [name for name in names if not is_installed(name, [*sys.path, str(target)])]:
        sys.exit(
            f"This Python lacks {', '.join(missing)}: put their wheels in {wheels}/. "
            "`make wheels` fetches the usual ones, on a machine with a network."
        )
    install(target, ROOT)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    main(*map(Path, sys.argv[1:]))
