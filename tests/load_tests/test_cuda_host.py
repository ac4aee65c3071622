"""The suite's measure of the CUDA runner's Python. No measured figure is judged."""

import re

import pytest

from headrace.backends.cuda.batch import BlockTables
from headrace.load_tests.suite.bench import Bench
from headrace.load_tests.suite.cuda_host import cuda_host

pytestmark = [pytest.mark.kernels, pytest.mark.anyio]


async def test_one_stream_in_sixteen_gets_a_block_in_each_timed_step(tmp_path, monkeypatch):
    take_changes, counts = BlockTables.take_changes, []

    def noting(tables, spans):
        changes = take_changes(tables, spans)
        counts.append(changes.shape[1])
        return changes

    monkeypatch.setattr(BlockTables, "take_changes", noting)
    unused = dict.fromkeys(("model", "device", "peer", "stack"))
    bench = Bench(repeats=1, quick=True, scratch=tmp_path, **unused)

    [row] = [str(row) async for row in cuda_host(bench)]

    assert re.search(r"32 streams, launches stubbed \| [\d,.]+ µs \| target: 300", row)
    assert counts[-50:] == [2] * 50
