"""An application with modules and process-wide settings of its own, run in a fresh interpreter."""

import json
import subprocess
import sys

import pytest

OWN_MODULES = ("api", "cache", "sampler", "async_engine", "load_tests")

APPLICATION = """
import asyncio, gc, json, logging, random, signal, sys, threading

import api, async_engine, cache, load_tests, sampler
import numpy, psutil, torch

for number in (signal.SIGINT, signal.SIGTERM):
    signal.signal(number, lambda *_: None)
logging.basicConfig(level=logging.ERROR)
gc.set_threshold(701, 11, 12)


def state():
    root = logging.getLogger()
    return {
        "signals": repr([signal.getsignal(number) for number in signal.Signals]),
        "logging": repr((root.level, root.handlers, root.manager.disable, root.filters)),
        "gc": (gc.isenabled(), gc.get_threshold(), gc.get_freeze_count()),
        "switch interval": sys.getswitchinterval(),
        "random": hash(random.getstate()),
        "numpy": hash(numpy.random.get_state()[1].tobytes()) + numpy.random.get_state()[2],
        "torch": hash(torch.get_rng_state().numpy().tobytes()),
        "torch modes": (
            torch.get_num_threads(), torch.is_grad_enabled(), str(torch.get_default_dtype())
        ),
        "subnormals": sys.float_info.min / 2 > 0,
    }


report = {"before": state(), "threads": []}
from headrace import AsyncEngine, SamplingParams


async def generate(engine):
    result = await engine.generate("hello", SamplingParams(max_tokens=4, ignore_eos=True))
    report["tokens"], report["during"] = len(result.token_ids), state()


async def open_and_close():
    async with AsyncEngine(sys.argv[1], threads=8) as engine:
        await generate(engine)


async def never_close():
    await generate(await AsyncEngine(sys.argv[1]).__aenter__())


for _ in range(3):
    asyncio.run(open_and_close())
    for thread in threading.enumerate():
        if thread.name.startswith(("AnyIO", "headrace")):
            thread.join(30)
    report["threads"].append(psutil.Process().num_threads())
report["after"] = state()
report["own"] = [module.OWNER for module in (api, async_engine, cache, load_tests, sampler)]
asyncio.run(never_close())
print(json.dumps(report))
"""


@pytest.fixture(scope="module")
def run(tiny_llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("application")
    for name in OWN_MODULES:
        (folder / f"{name}.py").write_text("OWNER = 'application'\n")
    (folder / "main.py").write_text(APPLICATION)
    command = [sys.executable, "main.py", tiny_llama]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=200)


@pytest.fixture(scope="module")
def report(run):
    assert run.returncode == 0, run.stderr
    return json.loads(run.stdout)


def test_it_generates_beside_modules_named_like_its_own(report):
    assert (report["tokens"], report["own"]) == (4, ["application"] * len(OWN_MODULES))


def test_process_wide_state_is_left_alone(report):
    assert report["during"] == report["before"]
    assert report["after"] == report["before"]


def test_threads_do_not_pile_up(report):
    first, _, last = report["threads"]
    # A joined thread can outlive its join by a moment, but a device left open keeps all 8.
    assert last - first < 8


def test_it_prints_nothing_and_exits_even_with_an_engine_left_open(run):
    assert (run.returncode, run.stderr, run.stdout.count("\n")) == (0, "", 1)
