"""Every kernel compiles for real GPUs, in bfloat16 at real shapes, with no GPU at hand."""

import json
import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.kernels

KERNELS = {
    *("embed", "make_rotations", "add_norm", "gate", "rope_and_store", "_attend", "_merge"),
    *("adjust_tiles", "bound_rows", "sweep_tiles", "settle_rows", "score_tiles", "score_rows"),
}
# What sm_86 and sm_89 allow, the least of any supported card.
SHARED_BYTES = 99 << 10


@pytest.fixture(scope="module", params=[("80", "0.5b"), ("90", "8b")], ids="-".join)
def report(request, pytestconfig):
    # A process of its own, since Triton settles on interpreting or compiling as it is imported.
    finished = subprocess.run(
        [sys.executable, "-m", "tests.support.compile_kernels", *request.param],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        cwd=pytestconfig.rootpath,
        capture_output=True,
        text=True,
    )
    assert finished.returncode == 0, finished.stderr[-4000:]
    report = json.loads(finished.stdout)
    assert report["target"] == int(request.param[0])
    return report


def test_every_kernel_compiles_within_shared_memory_and_registers(report):
    assert {kernel["name"] for kernel in report["warmed"]} == KERNELS
    assert [kernel for kernel in report["warmed"] if kernel["shared"] > SHARED_BYTES] == []
    assert [kernel for kernel in report["warmed"] if kernel["spills"]] == []


def test_attention_runs_on_tensor_cores(report):
    assert {kernel["name"] for kernel in report["warmed"] if kernel["tensor_cores"]} == {"_attend"}


def test_no_step_after_start_up_meets_a_compile(report):
    assert report["launches_after_start_up"] > 1000
    assert report["compiled_after_start_up"] == []
