"""Check what users install: build it, install it outside the checkout and serve a request."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import venv
import zipfile
from collections.abc import Mapping
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.append(str(ROOT))

from tests.support import SMOLLM  # noqa: E402
from tests.support.server import run_server  # noqa: E402

# Not taken from setup.py, which is what is being checked.
INSTALLS_AS = {
    "async_engine": "headrace",
    "api": "headrace/api",
    "cache": "headrace/cache",
    "load_tests": "headrace/load_tests",
    "sampler": "headrace/sampler",
}
PACKAGE_DATA = ("playground/static/*", "alice.txt", "shapes/*/config.json")
NATIVE_LIBRARY = "headrace/backends/cpu/_native" + sysconfig.get_config_var("EXT_SUFFIX")


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="headrace-") as temporary:
        scratch = Path(temporary).resolve()
        source = copy_source(scratch / "source")
        sdist, wheel = build(source, scratch / "dist")
        check_contents(wheel, source)

        ready = serve_once(install(wheel, scratch / "from-wheel"))
        assert ready.startswith("cpu ("), ready
        print(f"From the wheel: {ready}")

        no_compiler = dict.fromkeys(["CC", "CXX"], str(scratch / "no-such-compiler"))
        ready = serve_once(install(sdist, scratch / "no-compiler", no_compiler))
        assert ready.startswith("reference ("), ready
        assert "C++ compiler" in ready, ready
        print(f"Without a compiler: {ready}")


def copy_source(destination: Path) -> Path:
    """Leave out what git ignores: an old egg-info would hide a gap in MANIFEST.in."""
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in listed.split("\0"):
        if (ROOT / name).is_file():
            (destination / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, destination / name)
    return destination


def build(source: Path, dist: Path) -> tuple[Path, Path]:
    """An sdist, and the wheel that is built from it."""
    run(sys.executable, "-m", "build", "--outdir", dist, source, cwd=source.parent)
    [sdist], [wheel] = dist.glob("*.tar.gz"), dist.glob("*.whl")
    return sdist, wheel


def check_contents(wheel: Path, source: Path) -> None:
    expected = {NATIVE_LIBRARY, "headrace/py.typed"} | {
        f"{package}/{path.relative_to(source / folder).as_posix()}"
        for folder, package in INSTALLS_AS.items()
        for pattern in ("*.py", *PACKAGE_DATA)
        for path in (source / folder).rglob(pattern)
    }
    with zipfile.ZipFile(wheel) as archive:
        held = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert not expected - held, f"{wheel.name} lacks {sorted(expected - held)}"
    assert not held - expected, f"{wheel.name} should not hold {sorted(held - expected)}"


def install(package: Path | str, home: Path, env: Mapping[str, str] | None = None) -> Path:
    """Make an environment that holds headrace alone, and borrows this one's other packages."""
    venv.create(home, symlinks=True)
    python = home / "bin" / "python"
    pip = [sys.executable, "-m", "pip", "--python", str(python)]
    run(*pip, "install", "--no-deps", "--no-cache-dir", package, cwd=home, env=env)

    # Python does not read the .pth files of a folder added this way, so the editable install of
    # the checkout stays out of sight.
    [site_packages] = home.glob("lib/*/site-packages")
    (site_packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    location = run(python, "-c", "import headrace; print(headrace.__file__)", cwd=home).strip()
    assert Path(location).is_relative_to(site_packages), location
    return home


def serve_once(home: Path) -> str:
    """Get one completion from the environment's server, stop it and return its device."""
    with run_server(home, SMOLLM, command=[home / "bin" / "headrace"]) as server:
        ready: str = server.wait_ready()["device"]
        request = {"prompt": "The capital of France is", "temperature": 0, "max_tokens": 1}
        status, _, reply = server.request("/v1/completions", request)
        assert status == 200, reply
        assert json.loads(reply)["choices"][0]["text"] == " Paris", reply
        server.process.terminate()
        assert server.process.wait(timeout=60) == 0, server.log
    return ready


def run(*command: Path | str, cwd: Path, env: Mapping[str, str] | None = None) -> str:
    """Return a command's output, which is shown only if it fails."""
    done = subprocess.run(
        command, cwd=cwd, env={**os.environ, **(env or {})}, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(f"{done.stdout}{done.stderr}failed: {' '.join(map(str, command))}")
    return done.stdout


if __name__ == "__main__":
    main()
