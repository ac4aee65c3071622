"""Decode beside the machine's memory bandwidth, and prefill beside its multiply-add rate."""

import gc
import statistics
from collections.abc import AsyncIterator

from headrace.load_tests.suite.bench import Bench, TableRow
from headrace.load_tests.suite.workloads import LONG, SOLO, warm_url


async def limits(bench: Bench) -> AsyncIterator[TableRow]:
    from headrace.load_tests.suite import peaks  # It imports torch.

    gc.freeze()  # Or later parts would time this client's walks over torch's heap.
    url, config = await warm_url(bench), peaks.config_of(bench.model)
    bandwidth = bf16 = f32 = 0.0
    token_seconds, prefill_seconds = [], []
    for _ in range(bench.repeats):
        bandwidth = max(bandwidth, peaks.bytes_per_s(bench.size(2**30)))
        bf16 = max(bf16, peaks.multiply_adds_per_s("bfloat16"))
        f32 = max(f32, peaks.multiply_adds_per_s("float32"))
        solo, long = await SOLO.run(bench, url), await LONG.run(bench, url)
        token_seconds += [s for each in solo.exchanges if (s := each.seconds_per_token)]
        prefill_seconds += [s for each in long.exchanges if (s := each.first_token_seconds)]

    read = peaks.decode_bytes(config) / statistics.median(token_seconds)
    yield TableRow(
        "solo decode, weights read",
        f"{read / 1e9:.1f} GB/s",
        f"torch's best read (sum, matrix-vector, dot): {bandwidth / 1e9:.1f}",
        f"{read / bandwidth:.0%}",
    )
    work = peaks.prefill_multiply_adds(config, bench.size(LONG.prompt))
    rate = work / statistics.median(prefill_seconds)
    yield TableRow(
        "long prefill, multiply-adds",
        f"{rate / 1e9:.0f} G/s",
        f"torch's best matrix product: {bf16 / 1e9:.0f} in bf16, {f32 / 1e9:.0f} in f32",
        f"{rate / max(bf16, f32):.0%}",
    )
