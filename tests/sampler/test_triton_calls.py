"""What a GPU asks of the Triton sampler beyond its results: fixed memory, and padded batches."""

from functools import partial

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from headrace.sampler.rows import TOKEN, Row, SlotSetup, pack_rows
from headrace.sampler.settings import Settings
from headrace.sampler.triton.layout import PADDING_ROW
from headrace.sampler.triton.sampler import TritonSampler
from tests.support.gpu import open_gpu, poisoned_memory
from tests.support.samplers import masks_allowing

pytestmark = pytest.mark.kernels


@pytest.fixture
def gpu():
    with poisoned_memory():
        yield open_gpu()


class Allocations(TorchDispatchMode):
    """The bytes of each tensor on `device` that an op gave new memory."""

    def __init__(self, device):
        super().__init__()
        self._device = device
        self.sizes = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if not any(returned.alias_info for returned in op._schema.returns):
            tensors = (leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor))
            self.sizes += [t.nbytes for t in tensors if t.device == self._device and t.nbytes]
        return result


def upload(device, array, into=None):
    """As on a card, an upload without a target takes new memory."""
    if into is None:
        into = torch.empty_like(torch.from_numpy(array), device=device)
    return into.copy_(torch.from_numpy(array))


def test_calls_allocate_nothing_that_grows_with_the_vocabulary(gpu):
    vocab_size = 8192
    logits = torch.zeros(2, vocab_size, device=gpu.device)
    rows = [Row(slot, 0, alternatives=1) for slot in range(2)]
    asked = gpu.upload(pack_rows([Row(0, 1), Row(1, 1)], None))

    sampler = TritonSampler(2, vocab_size, gpu.device, partial(upload, gpu.device))
    with Allocations(gpu.device) as sampling:
        sampler.set_up(SlotSetup(0, Settings(top_k=5, repetition_penalty=2), [1, 2], [3]))
        sampler.set_up(SlotSetup(1, Settings(top_p=0.5)))
        sampler.sample(logits, rows, masks_allowing({0: [1, 2]}, vocab_size))
    with Allocations(gpu.device) as drawing:
        sampler.draw(logits, asked)

    assert 0 < max(sampling.sizes) < vocab_size // 8  # Less than a bit for each token.
    assert drawing.sizes == []


def test_slots_share_one_upload_unless_their_prompts_are_long(gpu):
    sampler = TritonSampler(3, 4, gpu.device, partial(upload, gpu.device))

    def uploads(prompt_length):
        settings = Settings(temperature=0, repetition_penalty=2)
        for slot in range(3):
            sampler.set_up(SlotSetup(slot, settings, prompt=(slot,) * prompt_length))
        with Allocations(gpu.device) as allocations:
            sampler.apply_setups()
        return len(allocations.sizes)

    assert uploads(2000) == 1
    assert uploads(40_000) == 2
    # Each slot's own token leads, unless its penalty has reached the device.
    logits = torch.tensor([[3.0, 0, 0, 2], [0, 3, 0, 2], [0, 0, 3, 2]], device=gpu.device)
    records = sampler.sample(logits, [Row(slot, 0) for slot in range(3)])
    assert records[:, TOKEN].tolist() == [3, 3, 3]


def test_padding_rows_change_no_slot(gpu):
    sampler = TritonSampler(3, 4, gpu.device, gpu.upload)
    for slot in range(3):
        sampler.set_up(SlotSetup(slot, Settings(temperature=0, presence_penalty=2)))
    sampler.apply_setups()
    logits = torch.tensor([[0.0, 0.5, 1.0, 1.5]] * 3, device=gpu.device)

    def draw(*slots):
        asked = np.array([PADDING_ROW] * 3, np.int32)
        asked[: len(slots)] = pack_rows([Row(slot, 0) for slot in slots], None)
        return sampler.draw(logits, gpu.upload(asked))[: len(slots), TOKEN].tolist()

    assert draw(0, 1, 2) == [3, 3, 3]
    assert draw(1) == [2]
    assert sampler.last_tokens.tolist() == [3, 2, 3]
    assert draw(0, 1, 2) == [2, 1, 2]


def test_more_rows_than_slots_are_refused(gpu):
    sampler = TritonSampler(1, 4, gpu.device, gpu.upload)
    with pytest.raises(ValueError, match="has 2 rows but the sampler has room for 1"):
        sampler.sample(torch.zeros(2, 4, device=gpu.device), [Row(0, 0), Row(0, 1)])
