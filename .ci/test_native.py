"""Runs the C++ under sanitizers. It is built outside the tree, and needs GCC on Linux.

The tests of the kernels and the sampler run under AddressSanitizer and UBSan. Python cannot run
under ThreadSanitizer, so a C++ driver works the thread pool and the device's queue there.
"""

import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
NATIVE = ROOT / "async_engine/backends/cpu/native"
DRIVER = ROOT / "tests/async_engine/backends/cpu/threads_driver.cpp"
TESTS = ["tests/async_engine/backends/cpu", "tests/sampler", "tests/async_engine/test_any_input.py"]
# The sanitizer's own bookkeeping takes memory, and makes a real model take many minutes.
LEFT_OUT = "not real_model and not takes_no_memory"
COMPILER = os.environ.get("CXX", "g++")
FLAGS = ["-O1", "-g1", "-std=c++17", "-pthread", "-ffp-contract=off", "-Wno-psabi"]
INCLUDES = [f"-I{NATIVE}", f"-I{ROOT / 'sampler/native'}"]
PYTEST = """
import sys, pytest
from headrace.backends.cpu import library
library._path = lambda: sys.argv[1]
sys.exit(pytest.main(sys.argv[2:]))
"""


def build(target: Path, sources: list[Path], *flags: str) -> None:
    def compile_one(source: Path) -> Path:
        output = target.with_name(f"{target.stem}-{source.stem}.o")
        command = [COMPILER, *FLAGS, *INCLUDES, *flags, "-c", source, "-o", output]
        subprocess.run(command, check=True)
        return output

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
        objects = list(threads.map(compile_one, sources))
    subprocess.run([COMPILER, *FLAGS, *flags, *objects, "-o", target], check=True)


def runtime(name: str) -> str:
    return subprocess.check_output([COMPILER, f"-print-file-name={name}"], text=True).strip()


def check_memory(folder: Path) -> None:
    library = folder / "native.so"
    sanitizers = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    flags = [*sanitizers, "-D_GLIBCXX_ASSERTIONS", "-fPIC", "-shared"]
    build(library, sorted(NATIVE.glob("*.cpp")), *flags)
    environment = os.environ | {
        # Python has no C++ runtime of its own, and the sanitizer must find one at start-up.
        "LD_PRELOAD": f"{runtime('libasan.so')} {runtime('libstdc++.so')}",
        "ASAN_OPTIONS": "detect_leaks=0",  # Python frees little at exit.
        "UBSAN_OPTIONS": "print_stacktrace=1",
        "CUDA_VISIBLE_DEVICES": "",
    }
    # A report that pytest captured would die with the process.
    arguments = ["-q", "--capture=sys", "-m", "not kernels", "-k", LEFT_OUT, *TESTS, *sys.argv[1:]]
    command = [sys.executable, "-c", PYTEST, library, *arguments]
    subprocess.run(command, cwd=ROOT, env=environment, check=True)


def check_threads(folder: Path) -> None:
    program = folder / "threads"
    build(program, [DRIVER, NATIVE / "thread_pool.cpp"], "-fsanitize=thread")
    subprocess.run([program], env=os.environ | {"TSAN_OPTIONS": "halt_on_error=1"}, check=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        check_threads(Path(scratch))
        check_memory(Path(scratch))
