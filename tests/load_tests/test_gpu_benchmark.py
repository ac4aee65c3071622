"""The GPU benchmark, rehearsed at toy sizes. No measured figure is judged."""

import re
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, ContinuousBatchingConfig

from headrace.backends.cuda.runner import CudaRunner
from headrace.load_tests.gpu import serving, table
from headrace.load_tests.gpu.kernels import KernelTimer, sample_by_sorting
from headrace.load_tests.gpu.layers import LayerSizes, Work, delta_rule_work, experts_work
from headrace.load_tests.gpu.products import SCHEMES, ProductSizes, product_work
from headrace.load_tests.gpu.serving import SHAPES, Rates, ServingLoad, bytes_read_by_a_step
from headrace.load_tests.gpu.table import Sizes, measure
from headrace.sampler.settings import Settings
from tests.support.fake_device import FakeDevice
from tests.support.gpu import ON_CARD, HostGpu, Mark, open_gpu, poisoned_memory, use_stand_in
from tests.support.models import TINY

TOY_LAYERS = LayerSizes(rows=1, experts=(3, 2, 16, 8), delta_rule=(1, 2, 4))
TOY_PRODUCTS = ProductSizes((8, 256), batches=(1, 3))


@pytest.fixture
def toy_model(tmp_path):
    toy = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
    config = TINY | toy | {"max_position_embeddings": 16, "dtype": "float16"}
    AutoConfig.for_model("llama", **config).save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.kernels
def test_every_row_of_the_table_is_measured(monkeypatch, toy_model):
    if not ON_CARD:
        use_stand_in(monkeypatch)
    batching = ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=32)
    loads = ServingLoad(toy_model, 1, 2, 5), ServingLoad(toy_model, 2, 2, 8)
    sizes = Sizes(
        (2, 500),
        1 << 20,
        1,
        *loads,
        {"continuous_batching_config": batching},
        TOY_LAYERS,
        TOY_PRODUCTS,
    )

    rows = list(measure(open_gpu(), sizes))

    # A figure that came out as nan or inf would be missing here.
    results, counts = [result for _, result, _ in rows], [3, 3, 2, 2, *[4] * 6, 3, 4, 3]
    assert [len(re.findall(r"\d[\d,.]*", result)) for result in results] == counts


@pytest.fixture
def rows_of_known_measurements(monkeypatch):
    sizes = Sizes(layers=TOY_LAYERS, products=TOY_PRODUCTS)
    plain_product = product_work(HostGpu(0), TOY_PRODUCTS, 1, None).bytes_moved
    timer = SimpleNamespace(
        samplers=lambda rows, width, settings: (100e-6 if settings.top_k else 400e-6, 1200e-6),
        bandwidth=lambda: 125 * bytes_read_by_a_step(SHAPES / "8b"),
        op=lambda work: (
            150e-6 if work.bytes_moved == plain_product else 50e-6,
            75 * bytes_read_by_a_step(SHAPES / "8b"),
        ),
        decode_step=lambda load, settings: {sizes.crowd: 0.002}[load],
    )
    rates = {
        (sizes.solo, True): Rates(90, 100),
        (sizes.crowd, True): Rates(60_000, 490),
        (sizes.crowd, False): Rates(40_000, 300),
    }

    async def run_headrace(load, overlap=True):
        return rates[load, overlap]

    monkeypatch.setattr(table, "KernelTimer", lambda *_: timer)
    monkeypatch.setattr(table, "run_headrace", run_headrace)
    monkeypatch.setattr(table, "run_transformers", lambda load, _: {sizes.crowd: 24_000}[load])
    monkeypatch.setattr(table, "peer_has_flash_attention", lambda: False)
    return list(measure(HostGpu(0), sizes))


def test_the_table_works_its_figures_out_from_the_measurements(rows_of_known_measurements):
    assert [result for _, result, _ in rows_of_known_measurements] == [
        "100 us, 12.0x the sort's speed (1,200 us)",
        "400 us, 3.0x the sort's speed (1,200 us)",
        *["50 us, 60% of the bandwidth"] * 2,
        *["50 us, 60% of the bandwidth, 3.00x cuBLAS's speed on plain weights (150 us)"] * 6,
        "100.0 tokens/s, 80% of what 1,876 GB/s allows",
        "2.0% around steps of 2.00 ms; 40.0% without the overlap, which gains 1.50x",
        "60,000, 2.50x transformers' 24,000 (its slow path: flash attention is not installed)",
    ]


def test_the_targets_are_those_of_the_manual(rows_of_known_measurements, pytestconfig):
    manual = (
        (pytestconfig.rootpath / "docs/gpu.md").read_text().partition("| Measure | Target |")[2]
    )
    promised = [line.split("|")[2] for line in manual.partition("\n\n")[0].splitlines()[2:]]
    printed = [target for _, _, target in rows_of_known_measurements if target]

    def bounds(target):
        for words, sign in {"at most": "<=", "at least": ">=", "below": "<"}.items():
            target = target.lower().replace(words, sign)
        return re.findall(r"[<>]=? [\d.]+", target)

    assert list(map(bounds, printed)) == list(map(bounds, promised))
    assert [bool(bounds(target)) for target in printed] == [True] * 4


def test_bandwidth_is_the_ballast_over_the_better_median_time(monkeypatch):
    milliseconds = iter([9, 4, 3, 1, 2, 50])  # Three sums, and three copies.
    monkeypatch.setattr(Mark, "elapsed_time", lambda *_: next(milliseconds))

    assert KernelTimer(HostGpu(0), 8000, 3).bandwidth() == pytest.approx(8000 / 0.002)


def test_an_op_is_rated_by_the_picked_experts_or_by_states_read_and_written(monkeypatch):
    monkeypatch.setattr(Mark, "elapsed_time", lambda *_: 2)
    gpu = HostGpu(0)

    assert experts_work(gpu, TOY_LAYERS).bytes_moved == 2 * (3 * 16 * 8) * 2
    assert delta_rule_work(gpu, TOY_LAYERS).bytes_moved == 2 * (2 * 4 * 4) * 4
    assert KernelTimer(gpu, 8000, 1).op(Work(lambda: None, 600)) == pytest.approx((0.002, 300_000))


def test_a_product_is_rated_by_its_weights_as_a_file_holds_them():
    schemes = None, *SCHEMES.values()
    works = [product_work(HostGpu(0), TOY_PRODUCTS, 3, scheme) for scheme in schemes]

    # GGUF's Q4_K has 144 bytes, as its steps are narrower than a byte.
    assert [work.bytes_moved // 8 for work in works] == [512, 148, 210, 260]


@pytest.mark.anyio
@pytest.mark.parametrize(("overlap", "in_flight"), [(True, 2), (False, 1)])
async def test_rates_leave_out_the_warm_up_and_the_decode_rate_prefill_too(
    monkeypatch, toy_model, overlap, in_flight
):
    device, seconds = FakeDevice().install(monkeypatch), []
    receive = device.receive

    async def timed_receive():
        landed = await receive()
        steps = [step for kind, step in device.calls if kind == "forward"]
        seconds.append(1 if steps[len(seconds)].token_count > 1 else 0.125)
        return landed

    device.receive = timed_receive
    monkeypatch.setattr(serving, "time", SimpleNamespace(monotonic=lambda: sum(seconds)))
    rates = await serving.run_headrace(ServingLoad(toy_model, 1, 4, 9), overlap=overlap)

    assert rates == pytest.approx(Rates(9 / (1 + 8 * 0.125), 1 / 0.125))
    assert device.most_in_flight == in_flight


@pytest.mark.kernels
def test_timed_step_draws_a_token_for_every_stream(monkeypatch, toy_model):
    sample, landings = CudaRunner.sample, []

    def noting(*args):
        landings.append(sample(*args))
        return landings[-1]

    monkeypatch.setattr(CudaRunner, "sample", noting)
    with poisoned_memory():
        KernelTimer(open_gpu(), 1 << 20, 1).decode_step(ServingLoad(toy_model, 2, 2, 8), Settings())

    samples = landings[-1]().samples
    assert len(samples.token_ids) == 2
    assert not samples.failed


def test_sort_based_peer_draws_from_the_same_tokens():
    torch.manual_seed(0)
    logits = torch.tensor([0.05, 0.4, 0.1, 0.3, 0.15]).log().repeat(300, 1)
    drawn = sample_by_sorting(logits, Settings(top_k=4, top_p=0.8))
    assert set(drawn.flatten().tolist()) == {1, 3, 4}


@pytest.mark.parametrize(("shape", "billions"), [("0.5b", 0.5), ("8b", 8.0)])
def test_shapes_have_their_sizes_and_a_step_reads_all_but_the_embedding(shape, billions):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(SHAPES / shape))
    linears = [layer for layer in model.modules() if isinstance(layer, torch.nn.Linear)]

    assert round(model.num_parameters() / 1e9, 1) == billions
    assert bytes_read_by_a_step(SHAPES / shape) == sum(2 * m.weight.numel() for m in linears)
