"""Runs each measurement, and words it as a row beside its target."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import anyio
import torch

from headrace.backends.cuda.gpu import Gpu
from headrace.load_tests.gpu.kernels import KernelTimer
from headrace.load_tests.gpu.layers import LayerSizes, delta_rule_work, experts_work
from headrace.load_tests.gpu.products import SCHEMES, ProductSizes, product_work
from headrace.load_tests.gpu.serving import (
    SAMPLING,
    SHAPES,
    ServingLoad,
    bytes_read_by_a_step,
    peer_has_flash_attention,
    run_headrace,
    run_transformers,
)
from headrace.sampler.settings import Settings


@dataclass(frozen=True, slots=True)
class Sizes:
    logits: tuple[int, int] = (128, 131_072)
    ballast_bytes: int = 8 << 30
    repeats: int = 30
    solo: ServingLoad = field(default=ServingLoad(SHAPES / "8b", 1, 64, 256))
    crowd: ServingLoad = field(default=ServingLoad(SHAPES / "0.5b", 256, 64, 256))
    peer_options: dict[str, Any] = field(default_factory=dict)
    layers: LayerSizes = field(default_factory=LayerSizes)
    products: ProductSizes = field(default_factory=ProductSizes)


def measure(gpu: Gpu, sizes: Sizes) -> Iterator[tuple[str, str, str]]:
    """What was measured, the result, and the target on an H100."""
    timer = KernelTimer(gpu, sizes.ballast_bytes, sizes.repeats)
    rows, vocab_size = sizes.logits
    for name, settings, target in (
        ("top-k + top-p", Settings(**SAMPLING), "<= 200 us, >= 8x"),
        ("top-p alone", Settings(top_p=0.9), ""),
    ):
        ours, sort = timer.samplers(rows, vocab_size, settings)
        result = f"{ours * 1e6:,.0f} us, {sort / ours:.1f}x the sort's speed ({sort * 1e6:,.0f} us)"
        yield f"{name}, {rows} x {vocab_size:,}", result, target
    bandwidth = timer.bandwidth()
    for name, work in (("experts", experts_work), ("delta rule", delta_rule_work)):
        seconds, rate = timer.op(work(gpu, sizes.layers))
        result = f"{seconds * 1e6:,.0f} us, {rate / bandwidth:.0%} of the bandwidth"
        yield f"{name}, one layer, {sizes.layers.rows} streams", result, ""
    yield from _products(gpu, timer, sizes.products, bandwidth)
    step = timer.decode_step(sizes.crowd, Settings(**SAMPLING))
    del timer
    torch.cuda.empty_cache()

    solo = anyio.run(run_headrace, sizes.solo).decode_steps_per_second
    limit = bandwidth / bytes_read_by_a_step(sizes.solo.model)
    result = f"{solo:,.1f} tokens/s, {solo / limit:.0%} of what {bandwidth / 1e9:,.0f} GB/s allows"
    yield f"{sizes.solo.model.name}, one stream", result, ">= 80%"

    crowd = f"{sizes.crowd.streams} streams, {sizes.crowd.model.name}"
    on, off = (anyio.run(partial(run_headrace, sizes.crowd, overlap=o)) for o in (True, False))
    gain = on.tokens_per_second / off.tokens_per_second
    # Not by the engine's own events: they count waits for the host inside a step as work.
    idle_on, idle_off = (1 - step * rates.decode_steps_per_second for rates in (on, off))
    result = (
        f"{idle_on:.1%} around steps of {step * 1e3:.2f} ms; "
        f"{idle_off:.1%} without the overlap, which gains {gain:.2f}x"
    )
    yield f"GPU idle between steps, {crowd}", result, "< 3%"

    ours, peer = (
        on.tokens_per_second,
        run_transformers(sizes.crowd, gpu.device, **sizes.peer_options),
    )
    result = f"{ours:,.0f}, {ours / peer:.2f}x transformers' {peer:,.0f}"
    if not peer_has_flash_attention():
        result += " (its slow path: flash attention is not installed)"
    yield f"tokens/s, {crowd}", result, ">= 1.5x"


def _products(
    gpu: Gpu, timer: KernelTimer, sizes: ProductSizes, bandwidth: float
) -> Iterator[tuple[str, str, str]]:
    outputs, inputs = sizes.matrix
    for rows in sizes.batches:
        plain, _ = timer.op(product_work(gpu, sizes, rows, None))
        for name, scheme in SCHEMES.items():
            seconds, rate = timer.op(product_work(gpu, sizes, rows, scheme))
            result = (
                f"{seconds * 1e6:,.0f} us, {rate / bandwidth:.0%} of the bandwidth, "
                f"{plain / seconds:.2f}x cuBLAS's speed on plain weights ({plain * 1e6:,.0f} us)"
            )
            yield f"{name} product, {outputs:,} x {inputs:,}, batch of {rows:,}", result, ""
