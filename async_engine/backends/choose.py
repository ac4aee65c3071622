"""Picks the back end that the options ask for."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from headrace.backends.clock import ClockDevice
from headrace.backends.cpu.device import CpuDevice
from headrace.backends.cpu.library import is_built
from headrace.backends.cuda import gpu
from headrace.backends.cuda.start_up import is_for_want_of_a_compiler
from headrace.backends.device import Device
from headrace.backends.host import usable_cores
from headrace.backends.reference import ReferenceRunner
from headrace.backends.threaded import ThreadedDevice
from headrace.errors import LoadError
from headrace.model.checkpoint import TensorSource
from headrace.model.description import Model
from headrace.model.hf_config import HfConfig
from headrace.options import EngineOptions


def open_device(
    config: Model | HfConfig,
    open_weights: Callable[[], TensorSource],
    vocab_size: int,
    options: EngineOptions,
) -> Device:
    kind, _, number = options.device.partition(":")
    if kind == "fake":
        return ClockDevice(vocab_size, options)
    index = int(number or 0)
    threads = options.threads or usable_cores()
    if isinstance(config, HfConfig):
        # Imported late, since transformers' modelling code takes seconds to import.
        from headrace.backends.hf.runner import HfRunner

        return ThreadedDevice(lambda: HfRunner(config, vocab_size, options), threads=threads)
    model = config, open_weights(), vocab_size, options
    if options.quantization and kind != "cuda":
        if kind not in ("auto", "cpu") or not is_built():
            raise LoadError(
                "quantization needs device cpu, with its kernels built by a C++ compiler, "
                "or device cuda"
            )
        kind = "cpu"
    obstacle = gpu.obstacle(index) if kind in ("auto", "cuda") else None
    if kind == "cuda" and obstacle:
        raise LoadError(f"device is {options.device} but {obstacle}: fix that, or use cpu")
    if kind in ("auto", "cuda") and not obstacle:
        # Imported late, since triton exists only on Linux.
        from headrace.backends.cuda.runner import CudaRunner

        with _needing_a_compiler():
            return ThreadedDevice(
                lambda: CudaRunner(gpu.Gpu(index), *model), torch.cuda.empty_cache
            )

    device: Device
    if kind != "reference" and is_built():
        device = CpuDevice(*model)
    else:
        device = ThreadedDevice(lambda: ReferenceRunner(*model), threads=threads)
        if kind != "reference":
            device.description += (
                ", which is slow: the native kernels were not built, "
                "so install a C++ compiler and then headrace again"
            )
    if obstacle and torch.cuda.device_count():
        device.description += f"; the GPU is unused because {obstacle}"
    return device


@contextmanager
def _needing_a_compiler() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_for_want_of_a_compiler(error):
            raise
        raise LoadError(
            f"Triton could not build its launcher ({error!s:.100}): install gcc and Python's "
            "headers (python3-dev), point CC at a compiler, or use device cpu"
        ) from error
