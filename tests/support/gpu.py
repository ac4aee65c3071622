"""The card if there is one, and else a stand-in under which Triton's interpreter runs kernels."""

import contextlib
import time

import numpy as np
import torch

from headrace.backends.cuda import gpu
from tests.support.recording import CaptureError, Graph, without_kernels

ON_CARD = torch.cuda.is_available()
# The interpreter's bfloat16 arithmetic is not to be trusted.
DTYPES = ("float32", "float16", "bfloat16") if ON_CARD else ("float32", "float16")
REAL_GPU = gpu.Gpu


class Mark:
    def __init__(self):
        self.time = time.monotonic()

    def synchronize(self):
        pass

    def elapsed_time(self, end):
        return (end.time - self.time) * 1000


class HostGpu:
    device = torch.device("cpu")
    name = "interpreter"
    processors = 2
    free = 4 << 30
    _is_capturing = False

    def __init__(self, index):
        pass

    def upload(self, array, into=None):
        self._not_in_a_capture("an upload")
        tensor = torch.tensor(array)
        if into is None:
            return tensor
        assert (into.shape, into.dtype) == (tensor.shape, tensor.dtype)
        return into.copy_(tensor)

    def download(self, tensor):
        self._not_in_a_capture("a download")
        return tensor.clone()

    def pinned(self, *shape):
        return torch.empty(shape, dtype=torch.int32)

    def copy(self, source, target):
        self._not_in_a_capture("a copy to or from the host")
        assert (source.shape, source.dtype) == (target.shape, target.dtype)
        target.copy_(source)

    def mark(self):
        self._not_in_a_capture("a mark")
        return Mark()

    def rehearse(self, launch):
        # The interpreter has nothing to compile, and is slow.
        with without_kernels():
            launch()

    def capture(self, launch):
        self.rehearse(launch)
        self._is_capturing = True
        try:
            return Graph(launch)
        finally:
            self._is_capturing = False

    def free_bytes(self):
        self._not_in_a_capture("a wait")
        return self.free

    def drop_cache(self):
        pass

    def _not_in_a_capture(self, what):
        if self._is_capturing:
            raise CaptureError(f"{what} inside a capture")


def open_gpu():
    return (REAL_GPU if ON_CARD else HostGpu)(0)


def use_stand_in(monkeypatch, kind=HostGpu):
    monkeypatch.setattr(gpu, "Gpu", kind)
    monkeypatch.setattr(gpu, "obstacle", lambda index: None)


@contextlib.contextmanager
def poisoned_memory():
    """Fresh tensors hold NaN or the largest integer, so reading one before writing it shows."""
    torch.use_deterministic_algorithms(not ON_CARD)
    try:
        # The interpreter computes with numpy, which warns of the infinities that kernels rely on.
        with np.errstate(all="ignore"):
            yield
    finally:
        torch.use_deterministic_algorithms(False)
