"""What a GPU would object to, and the stand-in cannot show because its device is the CPU."""

import json
import os
import subprocess
import sys

import pytest
import torch
from triton.runtime.jit import KernelInterface

from headrace.backends.hf.cuda_runner import HfCudaRunner
from headrace.model.hf_config import HfConfig
from headrace.options import EngineOptions
from headrace.sampler.settings import Settings
from headrace.scheduling.scheduler import Scheduler
from headrace.scheduling.sequence import TokenSequence
from tests.support.compile_transformers import SHAPES
from tests.support.hf_families import FAMILIES
from tests.support.models import TINY, random_model
from tests.support.strict_meta import StrictMeta, UploadingMetaGpu

QUICK = "gpt2", "olmo3"
# sm_80 stands for sm_86 and sm_89 too, which allow the least of any supported card.
SHARED_BYTES = {"80": 99 << 10, "90": 227 << 10}


@pytest.mark.parametrize(
    "family",
    [pytest.param(name, marks=[pytest.mark.families] * (name not in QUICK)) for name in FAMILIES],
)
def test_every_tensor_is_on_the_device_and_no_step_waits_for_it(tmp_path, monkeypatch, family):
    def launch(*arguments, **_):
        assert all(each.is_meta for each in arguments if isinstance(each, torch.Tensor))

    monkeypatch.setattr(KernelInterface, "__getitem__", lambda kernel, grid: launch)
    random_model(family, pad_token_id=0, **FAMILIES[family]).save_pretrained(tmp_path)
    config, options = HfConfig(tmp_path, None), EngineOptions(max_running=2, step_tokens=8)
    with StrictMeta() as device:
        runner = HfCudaRunner(UploadingMetaGpu(0), config, TINY["vocab_size"], options)
        assert runner.description.endswith("bfloat16)")
        # Its own code copies its rope's frequencies to the device in every step.
        device.may_wait = family == "phimoe"
        scheduler, steps = Scheduler(runner.capacity), 0
        for key, length in enumerate((1, 10)):
            scheduler.add(TokenSequence(key, [5] * length, 3, Settings(), 0))
        # Each step is planned before the last is committed, so that tokens are fed back.
        step = scheduler.plan()
        while step:
            runner.forward(step)
            landed, step = runner.sample(step, None)(), scheduler.plan()
            scheduler.commit(landed.samples)
            steps += 1
    assert steps >= 3


@pytest.mark.families
@pytest.mark.parametrize("capability", SHARED_BYTES)
@pytest.mark.parametrize("shape", SHAPES)
def test_real_shape_compiles_every_kernel_at_start_up(pytestconfig, shape, capability):
    # A process of its own, since Triton settles on interpreting or compiling as it is imported.
    finished = subprocess.run(
        [sys.executable, "-m", "tests.support.compile_transformers", capability, shape],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        cwd=pytestconfig.rootpath,
        capture_output=True,
        text=True,
    )
    assert finished.returncode == 0, finished.stderr[-4000:]
    report = json.loads(finished.stdout)
    assert {"_rope_and_store", "_attend"} <= {kernel["name"] for kernel in report["warmed"]}
    assert max(kernel["shared"] for kernel in report["warmed"]) <= SHARED_BYTES[capability]
    assert [kernel for kernel in report["warmed"] if kernel["spills"]] == []
    assert report["launches_after_start_up"] > 100
    assert report["compiled_after_start_up"] == []
