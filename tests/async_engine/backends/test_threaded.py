"""The threads of the back ends that compute in torch."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from headrace import AsyncEngine, SamplingParams
from headrace.backends.hf.cpu_runner import HfCpuRunner
from headrace.backends.reference import ReferenceRunner
from tests.support.models import random_model, save_model

pytestmark = pytest.mark.anyio


def hosts_threads():
    """As this thread has them, and as a new one gets them."""
    with ThreadPoolExecutor(1) as fresh:
        return torch.get_num_threads(), fresh.submit(torch.get_num_threads).result()


@pytest.mark.parametrize(("family", "runner"), [("gpt2", HfCpuRunner), ("llama", ReferenceRunner)])
async def test_threads_are_honoured_and_the_host_keeps_its_own(
    tmp_path, monkeypatch, family, runner
):
    seen, forward = set(), runner.forward

    def watched(*arguments):
        forward(*arguments)
        seen.add(torch.get_num_threads())

    monkeypatch.setattr(runner, "forward", watched)
    before = hosts_threads()
    threads = max(before) + 1
    folder = save_model(tmp_path, random_model(family))
    async with AsyncEngine(folder, device="reference", threads=threads) as engine:
        await engine.generate([1, 5], SamplingParams(max_tokens=2))
        assert hosts_threads() == before
    assert seen == {threads}
