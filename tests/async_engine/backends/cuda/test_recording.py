"""The stand-in for a CUDA graph shows the faults that a real one would."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from headrace.backends.cuda import row_kernels
from tests.support.gpu import ON_CARD, open_gpu
from tests.support.recording import CaptureError

pytestmark = pytest.mark.kernels
only_the_stand_in = pytest.mark.skipif(ON_CARD, reason="on a card, this fault spoils the process")


def add_by_kernel(x, update, width):
    row_kernels.add[1, 1](x, update, None, width)


def add_by_torch(x, update, width):
    x[:width] = x[:width] + update[:width]


by_kernel_and_by_torch = pytest.mark.parametrize("add", [add_by_kernel, add_by_torch])


def capture_a_sum(add):
    """A graph that adds the first `width` of `update` to `x`, which is then 0."""
    gpu = open_gpu()
    x, update = torch.zeros(4, device=gpu.device), torch.ones(4, device=gpu.device)
    held = SimpleNamespace(x=x, update=update, width=2, calls=0)

    def launch():
        held.calls += 1
        add(held.x, held.update, held.width)

    replay = gpu.capture(launch)
    held.x.zero_()
    return held, replay


@by_kernel_and_by_torch
def test_replay_reads_new_values_at_the_old_addresses_and_runs_no_python(add):
    held, replay = capture_a_sum(add)
    calls = held.calls

    replay()
    held.update.fill_(5)
    replay()

    assert (held.x.tolist(), held.calls) == ([6, 6, 0, 0], calls)


@by_kernel_and_by_torch
def test_scalar_is_baked_in(add):
    held, replay = capture_a_sum(add)
    held.width = 4
    replay()
    assert held.x.tolist() == [1, 1, 0, 0]


@by_kernel_and_by_torch
def test_tensor_that_takes_the_place_of_another_is_not_seen(add):
    held, replay = capture_a_sum(add)
    held.old, held.update = held.update, held.update * 5
    replay()
    assert held.x.tolist() == [1, 1, 0, 0]


@only_the_stand_in
@by_kernel_and_by_torch
def test_replay_that_would_use_freed_memory_raises(add):
    held, replay = capture_a_sum(add)
    held.update = held.update.clone()
    with pytest.raises(CaptureError, match="freed"):
        replay()


@only_the_stand_in
def test_what_a_capture_computes_and_keeps_for_later_holds_nothing():
    gpu, x, kept = open_gpu(), torch.ones(4), []
    replay = gpu.capture(lambda: kept.append(x + 1))
    assert kept[-1].isnan().all()
    replay()
    assert kept[-1].tolist() == [2] * 4


@only_the_stand_in
@pytest.mark.parametrize(
    "fault",
    [
        lambda gpu, x: gpu.upload(np.ones(4)),
        lambda gpu, x: gpu.download(x),
        lambda gpu, x: gpu.mark(),
        lambda gpu, x: x.copy_(torch.tensor([1.0, 2, 3, 4])),
        lambda gpu, x: x[0].item(),
        lambda gpu, x: bool(x.any()),
        lambda gpu, x: x.tolist(),
        lambda gpu, x: x.cpu(),
        lambda gpu, x: x[x > 0],
        lambda gpu, x: x.nonzero(),
    ],
)
def test_upload_or_host_read_inside_a_capture_raises(fault):
    gpu, x = open_gpu(), torch.ones(4)
    with pytest.raises(CaptureError, match="inside a capture"):
        gpu.capture(lambda: fault(gpu, x))
