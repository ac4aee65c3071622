"""Runs each row's measurements, and words them beside their targets."""

import gc
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import anyio
from triton.errors import TritonError

from headrace.backends.cuda.attention import DEFAULT_TILING, Tiling
from headrace.backends.cuda.gpu import Gpu
from headrace.load_tests.gpu.findings import Finding
from headrace.load_tests.gpu.kernels import KernelTimer
from headrace.load_tests.gpu.layers import delta_rule_work, experts_work
from headrace.load_tests.gpu.machine import describe_host, describe_versions, save_details
from headrace.load_tests.gpu.products import SCHEMES, RandomCodes, product_work
from headrace.load_tests.gpu.served import arrive_beside, stream_over_sockets
from headrace.load_tests.gpu.serving import (
    SAMPLING,
    ServingLoad,
    bytes_read_by_a_step,
    peer_has_flash_attention,
    run_headrace,
    run_transformers,
)
from headrace.load_tests.gpu.sizes import Sizes
from headrace.load_tests.gpu.steps import StepMaker
from headrace.load_tests.gpu.tiles import attention_work
from headrace.model.checkpoint import TensorSource
from headrace.model.config import read_config
from headrace.model.description import Attention, Model
from headrace.model.random_weights import RandomWeights
from headrace.sampler.settings import Settings
from headrace.scheduling.step import Step


@dataclass(frozen=True)
class Site:
    """What a row works with. The files that it leaves in `folder` go into the archive."""

    gpu: Gpu
    sizes: Sizes
    folder: Path

    @cached_property
    def timer(self) -> KernelTimer:
        return KernelTimer(self.gpu, self.sizes.ballast_bytes, self.sizes.repeats)

    @cached_property
    def bandwidth(self) -> float:
        return self.timer.bandwidth()

    def steps(
        self, model: Path, contexts: Sequence[int], source: TensorSource | None = None
    ) -> StepMaker:
        self.drop_garbage()
        _ = self.timer  # Its ballast comes first, as the KV cache takes what memory is left.
        return StepMaker(self.gpu, read_config(model), source or RandomWeights(), contexts)

    def seconds(self, steps: StepMaker, step: Step) -> float:
        return self.timer.seconds(partial(steps.launch, step))

    def drop_garbage(self) -> None:
        """Gives back whatever memory an engine that has closed still holds."""
        gc.collect()
        self.gpu.drop_cache()


def machine(site: Site) -> Iterator[Finding]:
    yield Finding("versions", describe_versions())
    yield Finding("host", describe_host())
    save_details(site.folder)
    gpu = site.gpu
    memory = f"{gpu.free_bytes() / 2**30:.0f} GiB free, {site.bandwidth / 1e9:,.0f} GB/s"
    yield Finding("GPU", f"{gpu.name}, {gpu.processors} processors, {memory}")


def crowd(site: Site) -> Iterator[Finding]:
    load = site.sizes.crowd
    on = anyio.run(run_headrace, load)
    yield Finding(f"tokens/s, {_streams(load)}", f"{on.tokens_per_second:,.0f}")
    site.drop_garbage()
    off = anyio.run(partial(run_headrace, load, overlap=False))
    gain = on.tokens_per_second / off.tokens_per_second
    result = f"{off.tokens_per_second:,.0f}, so the overlap gains {gain:.2f}x"
    yield Finding("the same without the overlap", result)

    steps = site.steps(load.model, [load.mean_context] * load.streams)
    step = site.seconds(steps, steps.steady(range(load.streams)))
    # Not by the engine's own events: they count waits for the host inside a step as work.
    idle_on, idle_off = (1 - step * rates.decode_steps_per_second for rates in (on, off))
    result = f"{idle_on:.1%} around steps of {_ms(step)}; {idle_off:.1%} without the overlap"
    yield Finding("GPU idle between steps", result, "< 3%")


def solo(site: Site) -> Iterator[Finding]:
    load = site.sizes.solo
    limit = site.bandwidth / bytes_read_by_a_step(read_config(load.model), RandomWeights())
    rate = anyio.run(run_headrace, load).decode_steps_per_second
    yield Finding(f"{load.model.name}, one stream", _tokens_within(site, rate, limit), ">= 80%")


def profiled_steps(site: Site) -> Iterator[Finding]:
    sizes, load = site.sizes, site.sizes.crowd
    steps = site.steps(load.model, [load.mean_context] * load.streams)
    steady = steps.steady(range(load.streams))
    mixed = steps.mixed(range(sizes.batch), sizes.long_prompt)
    for measure, step in (
        (f"steady step, {_streams(load)}", steady),
        (f"mixed step, {sizes.batch} streams and a prompt of {sizes.long_prompt:,}", mixed),
    ):
        on_gpu, on_host = site.seconds(steps, step), steps.host_seconds(step, sizes.repeats)
        yield Finding(measure, f"{_ms(on_gpu)} on the GPU, {_us(on_host)} to launch")
    # Last, as the profiler slows the launches that follow it, and some machines refuse it.
    for name, step in (("steady", steady), ("mixed", mixed)):
        count, seconds = steps.profile(step, site.folder / name)
        yield Finding(f"profile of the {name} step", f"{count} kernels and copies, {_ms(seconds)}")


def first_token(site: Site) -> Iterator[Finding]:
    sizes = site.sizes
    waits, gap = anyio.run(
        arrive_beside, sizes.company, sizes.long_prompt, sizes.launcher, site.folder
    )
    yield Finding(
        f"first token of a prompt of {sizes.long_prompt:,} beside {_streams(sizes.company)}",
        f"{_ms(statistics.median(waits))}, at most {_ms(max(waits))}; "
        f"the streams' longest gap is {_ms(gap)}",
    )


def sockets(site: Site) -> Iterator[Finding]:
    load = site.sizes.sockets
    summary, idle = anyio.run(stream_over_sockets, load, site.sizes.launcher, site.folder)
    assert summary.gap_ms
    yield Finding(
        f"websockets with text, {_streams(load)}",
        f"{summary.output_tokens_per_s:,.0f} tokens/s, {summary.tokens_per_frame:.1f} to a frame, "
        f"p99 gap {summary.gap_ms.p99:.1f} ms, GPU idle {idle:.1%}; "
        f"the clients take {summary.client_cpu_share:.0%} of a core",
    )


def sampler(site: Site) -> Iterator[Finding]:
    rows, vocab_size = site.sizes.logits
    for name, settings, target in (
        ("top-k + top-p", Settings(**SAMPLING), "<= 200 us, >= 8x"),
        ("top-p alone", Settings(top_p=0.9), ""),
    ):
        ours, sort = site.timer.samplers(rows, vocab_size, settings)
        result = f"{_us(ours)}, {sort / ours:.1f}x the sort's speed ({_us(sort)})"
        yield Finding(f"{name}, {rows} x {vocab_size:,}", result, target)


def long_context(site: Site) -> Iterator[Finding]:
    sizes, model = site.sizes, site.sizes.crowd.model
    steps = site.steps(model, [*[sizes.short_context] * sizes.batch, sizes.long_context])
    short, long = (
        site.seconds(steps, steps.steady(range(first, first + sizes.batch))) for first in (0, 1)
    )
    yield Finding(
        f"step of {sizes.batch} streams, one with {sizes.long_context:,} tokens, {model.name}",
        f"{_ms(long)}, {long / short:.2f}x that of short ones alone ({_ms(short)})",
    )


def whole_model(site: Site, model: Path, source: TensorSource, name: str) -> Iterator[Finding]:
    sizes = site.sizes
    steps = site.steps(model, [sizes.short_context] * sizes.batch, source)
    rate = 1 / site.seconds(steps, steps.steady([0]))
    limit = site.bandwidth / bytes_read_by_a_step(read_config(model), source)
    yield Finding(f"{name}, one stream", _tokens_within(site, rate, limit))
    for measure, step in (
        (f"{sizes.batch} streams", steps.steady(range(sizes.batch))),
        (f"a prompt of {sizes.long_prompt:,}", steps.mixed((), sizes.long_prompt)),
    ):
        seconds = site.seconds(steps, step)
        result = f"{step.token_count / seconds:,.0f} tokens/s, in a step of {_ms(seconds)}"
        yield Finding(f"{name}, {measure}", result)


def four_bit(site: Site) -> Iterator[Finding]:
    model = site.sizes.solo.model
    return whole_model(site, model, RandomCodes(SCHEMES["Q4_K"]), f"{model.name} in Q4_K")


def moe(site: Site) -> Iterator[Finding]:
    return whole_model(site, site.sizes.moe, RandomWeights(), "experts")


def hybrid(site: Site) -> Iterator[Finding]:
    return whole_model(site, site.sizes.hybrid, RandomWeights(), "delta rule and attention")


def products(site: Site) -> Iterator[Finding]:
    gpu, sizes = site.gpu, site.sizes.products
    outputs, inputs = sizes.matrix
    for rows in sizes.batches:
        plain, _ = site.timer.op(product_work(gpu, sizes, rows, None))
        for name, scheme in SCHEMES.items():
            seconds, rate = site.timer.op(product_work(gpu, sizes, rows, scheme))
            yield Finding(
                f"{name} product, {outputs:,} x {inputs:,}, batch of {rows:,}",
                f"{_us(seconds)}, {rate / site.bandwidth:.0%} of the bandwidth, "
                f"{plain / seconds:.2f}x cuBLAS's speed on plain weights ({_us(plain)})",
            )


def layers(site: Site) -> Iterator[Finding]:
    sizes = site.sizes.layers
    for name, work in (("experts", experts_work), ("delta rule", delta_rule_work)):
        seconds, rate = site.timer.op(work(site.gpu, sizes))
        result = f"{_us(seconds)}, {rate / site.bandwidth:.0%} of the bandwidth"
        yield Finding(f"{name}, one layer, {sizes.rows} streams", result)


def peer(site: Site) -> Iterator[Finding]:
    load = site.sizes.crowd
    ours = anyio.run(run_headrace, load).tokens_per_second
    site.drop_garbage()
    theirs = run_transformers(load, site.gpu.device, **site.sizes.peer_options)
    result = f"{ours:,.0f}, {ours / theirs:.2f}x transformers' {theirs:,.0f}"
    if not peer_has_flash_attention():
        result += " (its slow path: flash attention is not installed)"
    yield Finding(f"tokens/s, {_streams(load)}", result, ">= 1.5x")


def tiles(site: Site) -> Iterator[Finding]:
    sizes = site.sizes
    for path in (sizes.solo.model, sizes.crowd.model):
        timed = partial(_attention_seconds, site, read_config(path))
        usual = timed(DEFAULT_TILING)
        result = "; ".join(f"{load}: {_us(seconds)}" for load, seconds in usual.items())
        yield Finding(f"attention, one layer of {path.name}", result)
        for name, tiling in sizes.sweep.tilings():
            try:
                speeds = [usual[load] / seconds for load, seconds in timed(tiling).items()]
                result = "; ".join(f"{speed:.2f}x" for speed in speeds)
            except TritonError as error:
                result = f"does not compile or fit: {error!s:.150}"
            yield Finding(f"its speed with {name}", result)


MEASURES: dict[str, Callable[[Site], Iterator[Finding]]] = {
    "machine": machine,
    "crowd": crowd,
    "steps": profiled_steps,
    "first-token": first_token,
    "sockets": sockets,
    "long-context": long_context,
    "moe": moe,
    "hybrid": hybrid,
    "4-bit": four_bit,
    "solo": solo,
    "sampler": sampler,
    "products": products,
    "layers": layers,
    "peer": peer,
    "tiles": tiles,
}


def _attention_seconds(site: Site, model: Model, tiling: Tiling) -> dict[str, float]:
    work = partial(attention_work, site.gpu, model.parts(Attention)[0], model.dtype, tiling)
    loads = site.sizes.sweep.loads
    return {name: site.timer.seconds(work(extents).launch) for name, extents in loads.items()}


def _tokens_within(site: Site, rate: float, limit: float) -> str:
    allowed = f"what {site.bandwidth / 1e9:,.0f} GB/s allows"
    return f"{rate:,.1f} tokens/s, {rate / limit:.0%} of {allowed}"


def _streams(load: ServingLoad) -> str:
    return f"{load.streams} streams, {load.model.name}"


def _ms(seconds: float) -> str:
    return f"{seconds * 1e3:,.2f} ms"


def _us(seconds: float) -> str:
    return f"{seconds * 1e6:,.0f} us"
