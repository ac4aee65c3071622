"""A GPU that cannot be used is reported in words, so that the CPU can take over."""

import pytest
import torch

from headrace.backends.cuda.gpu import obstacle


@pytest.fixture(autouse=True)
def one_listed_gpu(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)


def test_driver_too_old_for_torch(monkeypatch):
    def start_cuda(index):
        raise RuntimeError("The NVIDIA driver on your system is too old")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "get_device_capability", start_cuda)
    assert obstacle(0) == "the driver cannot start CUDA 13.0"


@pytest.mark.parametrize(
    ("index", "capability", "reason"),
    [
        (0, (8, 0), None),
        (0, (7, 5), "the T4 is older than Ampere"),
        (1, (9, 0), "torch sees 1 GPUs"),
    ],
)
def test_gpu_must_exist_and_be_recent(monkeypatch, index, capability, reason):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: "T4")
    assert obstacle(index) == reason
