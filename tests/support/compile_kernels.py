"""Starts the CUDA back end with each launch turned into a compile, and prints what was built.

    python -m tests.support.compile_kernels CAPABILITY SHAPE

Its tensors are on torch's meta device, which holds no values. So any read of a device value on the
host, which on a GPU would be a hidden synchronisation, raises here.
"""

import dataclasses
import json
import random
import subprocess
import sys
import tempfile
import types
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget

from headrace import load_tests
from headrace.backends.cuda.runner import CudaRunner
from headrace.model.config import read_config
from headrace.model.random_weights import RandomWeights
from headrace.options import EngineOptions
from headrace.sampler.rows import NO_LOGPROBS, Samples
from headrace.sampler.settings import Settings
from headrace.scheduling.scheduler import Scheduler
from headrace.scheduling.sequence import TokenSequence
from tests.support.gpu import HostGpu


class MetaGpu(HostGpu):
    device = torch.device("meta")
    processors = 132

    def upload(self, array, into=None):
        return torch.from_numpy(array).to(self.device) if into is None else into

    def download(self, tensor):
        return torch.zeros(tensor.shape, dtype=tensor.dtype)


def compile_instead_of_launching(capability):
    """Returns the list to which each launch adds its compiled kernel."""
    triton.runtime.driver.set_active(
        types.SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )
    )
    launches = []

    def launcher(kernel, grid):
        assert all(grid), "an empty launch"
        return lambda *args, **options: launches.append(kernel.warmup(*args, grid=grid, **options))

    triton.JITFunction.__getitem__ = launcher
    return launches


def serve_a_mixed_load(runner):
    rng, scheduler = random.Random(0), Scheduler(runner.capacity)
    for key in range(70):
        prompt = rng.choices(range(1000), k=rng.choice((1, 2, 16, 17, 300)))
        settings = Settings(top_k=rng.choice((0, 1, 16)), presence_penalty=rng.choice((0.0, 1.0)))
        logprobs = rng.choices((NO_LOGPROBS, NO_LOGPROBS, 0, 20), k=2)
        scheduler.add(TokenSequence(key, prompt, rng.randrange(40), settings, 0, *logprobs))
    while step := scheduler.plan():
        runner.forward(step)
        samples = runner.sample(step, None)().samples
        scheduler.commit(Samples([1] * len(step.rows), frozenset(), samples.scores))


def describe(kernel):
    return {
        "name": kernel.name,
        "shared": kernel.metadata.shared,
        "tensor_cores": "mma" in kernel.asm["ptx"],
        "spills": spills(kernel),
    }


def spills(kernel):
    with tempfile.TemporaryDirectory() as folder:
        (cubin := Path(folder, "kernel.cubin")).write_bytes(kernel.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin])
    return b"STACK:0 " not in usage


def main(capability, shape):
    launches = compile_instead_of_launching(int(capability))
    config = read_config(Path(load_tests.__file__).parent / "shapes" / shape)
    config = dataclasses.replace(config, windows=(0, 1000), qk_norm=shape == "8b")
    runner = CudaRunner(MetaGpu(0), config, RandomWeights(), config.vocab_size, EngineOptions())
    warmed = set(launches)
    launches.clear()
    serve_a_mixed_load(runner)
    (target,) = {kernel.metadata.target.arch for kernel in warmed}
    report = {
        "target": target,
        "warmed": [describe(kernel) for kernel in warmed],
        "launches_after_start_up": len(launches),
        "compiled_after_start_up": [kernel.name for kernel in set(launches) - warmed],
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
