"""Picks the back end that the options ask for."""

from headrace.backends.cpu.device import CpuDevice
from headrace.backends.cpu.library import is_built
from headrace.backends.device import Device
from headrace.backends.reference import ReferenceRunner
from headrace.backends.threaded import ThreadedDevice
from headrace.errors import LoadError
from headrace.model.checkpoint import TensorSource
from headrace.model.config import ModelConfig
from headrace.options import EngineOptions


def open_device(
    config: ModelConfig, source: TensorSource, vocab_size: int, options: EngineOptions
) -> Device:
    if options.device not in ("auto", "cpu", "reference"):
        raise LoadError(f"device is {options.device!r}: use auto, cpu or reference")
    if options.device != "reference" and is_built():
        return CpuDevice(config, source, vocab_size, options)
    device = ThreadedDevice(lambda: ReferenceRunner(config, source, vocab_size, options))
    if options.device != "reference":
        device.description += (
            ", which is slow: the native kernels were not built, "
            "so install a C++ compiler and then headrace again"
        )
    return device
