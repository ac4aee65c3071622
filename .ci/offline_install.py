"""Installs the checkout into a folder, with no network, beside the packages this Python has.

python .ci/offline_install.py TARGET WHEELS
"""

import importlib.metadata
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parent.parent
TEST_PACKAGES = ["hypothesis", "pytest", "scipy"]


def is_installed(name: str, search_path: list[str]) -> bool:
    return any(importlib.metadata.distributions(name=name, path=search_path))


def main(target: Path, wheels: Path) -> None:
    shutil.rmtree(target, ignore_errors=True)
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--target", str(target)]
    pip += ["--no-index", "--no-deps", "--no-build-isolation"]
    absent = [w for w in wheels.glob("*.whl") if not is_installed(w.name.split("-")[0], sys.path)]
    if absent:
        subprocess.run([*pip, *absent], check=True)

    requirements = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    names = [re.split(r"[^\w-]", requirement)[0] for requirement in requirements] + TEST_PACKAGES
    if missing := [name for name in names if not is_installed(name, [*sys.path, str(target)])]:
        sys.exit(
            f"This Python lacks {', '.join(missing)}: put their wheels in {wheels}/. "
            "`make wheels` fetches the usual ones, on a machine with a network."
        )
    subprocess.run([*pip, ROOT], check=True)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
