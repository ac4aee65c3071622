"""The GPU benchmark's rows, rehearsed at toy sizes. No measured figure is judged."""

import dataclasses
import json
import re
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from headrace.chat.tokenizer import Tokenizer
from headrace.load_tests.gpu import serving, table
from headrace.load_tests.gpu.kernels import KernelTimer, sample_by_sorting
from headrace.load_tests.gpu.layers import LayerSizes, Work, delta_rule_work, experts_work
from headrace.load_tests.gpu.plan import SECONDS, TEST_ROWS
from headrace.load_tests.gpu.products import SCHEMES, ProductSizes, RandomCodes, product_work
from headrace.load_tests.gpu.served import LAUNCHER, save_made_up_tokenizer
from headrace.load_tests.gpu.serving import SHAPES, Rates, ServingLoad, bytes_read_by_a_step
from headrace.load_tests.gpu.sizes import Sizes
from headrace.load_tests.gpu.steps import StepMaker
from headrace.load_tests.gpu.table import MEASURES, Site
from headrace.model.config import read_config
from headrace.model.random_weights import RandomWeights
from headrace.sampler.settings import Settings
from tests.support.fake_device import FakeDevice
from tests.support.gpu import ON_CARD, HostGpu, Mark, open_gpu, poisoned_memory, use_stand_in
from tests.support.gpu_rehearsal import toy_sizes
from tests.support.manual import MANUAL

TOY_LAYERS = LayerSizes(rows=1, experts=(3, 2, 16, 8), delta_rule=(1, 2, 4))
TOY_PRODUCTS = ProductSizes((8, 256), batches=(1, 3))
# For each of a row's findings, how many figures it has. One that is nan or inf would be missing.
FIGURES = {
    "crowd": [1, 2, 3],
    "steps": [2, 2, 2, 2],
    "first-token": [3],
    "sockets": [5],
    "long-context": [3],
    "moe": [3, 2, 2],
    "hybrid": [3, 2, 2],
    "4-bit": [3, 2, 2],
    "solo": [3],
    "sampler": [3, 3],
    "products": [4] * 6,
    "layers": [2, 2],
    "peer": [3],
    "tiles": [2] * 6,
}
QUICK_ROWS = "long-context", "sampler", "products", "layers", "tiles"
# A card would end a stream of a few tokens before the next one began, or in a single frame.
CARD_STRETCH = 500


@pytest.fixture(scope="module")
def toys(tmp_path_factory):
    folder = tmp_path_factory.mktemp("toys")
    if not ON_CARD:
        return toy_sizes(folder)
    return dataclasses.replace(toy_sizes(folder, CARD_STRETCH), launcher=LAUNCHER)


@pytest.mark.kernels
@pytest.mark.parametrize(
    "row",
    [pytest.param(row, marks=() if row in QUICK_ROWS else pytest.mark.families) for row in FIGURES],
)
def test_a_row_is_measured(monkeypatch, tmp_path, toys, row):
    if not ON_CARD:
        use_stand_in(monkeypatch)

    with poisoned_memory():
        findings = list(MEASURES[row](Site(open_gpu(), toys, tmp_path)))

    assert [len(re.findall(r"\b\d[\d,.]*", each.result)) for each in findings] == FIGURES[row]
    if row == "steps":
        for step in ("steady", "mixed"):
            assert json.loads((tmp_path / f"{step}-trace.json").read_text())["traceEvents"]
            assert "Self CPU" in (tmp_path / f"{step}-kernels.txt").read_text()


@pytest.mark.families
@pytest.mark.parametrize("row", ["first-token", "sockets"])
def test_a_server_row_is_measured_however_fast_the_device(tmp_path, row):
    flag, program = LAUNCHER
    on_a_clock = f"import sys; sys.argv[sys.argv.index('cuda')] = 'fake:0'; {program}"
    sizes = dataclasses.replace(toy_sizes(tmp_path, CARD_STRETCH), launcher=(flag, on_a_clock))

    [finding] = MEASURES[row](Site(HostGpu(0), sizes, tmp_path))

    assert [len(re.findall(r"\b\d[\d,.]*", finding.result))] == FIGURES[row]


def test_the_rows_that_are_planned_are_those_measured_tested_and_documented():
    rows = MANUAL["gpu-report.md"].table("Row").rows

    assert [row for row in SECONDS if row not in TEST_ROWS] == [*MEASURES] == ["machine", *FIGURES]
    assert [(row[0].strip("`"), int(row[1])) for row in rows] == [*SECONDS.items()]


@pytest.mark.kernels
@pytest.mark.skipif(not ON_CARD, reason="the interpreter would take hours")
@pytest.mark.parametrize("name", ["0.5b", "8b", "8b in Q4_K", "moe", "hybrid", "ops"])
def test_the_benchmarks_kernels_run_at_their_real_widths(tmp_path, name):
    """The report runs this beside the other tests, so its rows find their kernels compiled."""
    sizes = Sizes(ballast_bytes=1 << 20, repeats=1)
    if name == "ops":
        site = Site(open_gpu(), sizes, tmp_path)
        for row in ("sampler", "products", "layers"):
            assert not [each for each in MEASURES[row](site) if re.search("nan|inf", each.result)]
        return
    shape, _, scheme = name.partition(" in ")
    model = read_config(SHAPES / shape)
    model = dataclasses.replace(model, layers=model.layers[-2:])
    source = RandomCodes(SCHEMES[scheme]) if scheme else RandomWeights()
    steps = StepMaker(open_gpu(), model, source, [sizes.short_context] * sizes.batch)

    # These raise if a row draws no token.
    assert steps.steady(range(sizes.batch)).token_count == sizes.batch
    assert steps.mixed((), sizes.long_prompt).token_count == sizes.long_prompt


class KnownSite(Site):
    """Every measurement has a known result. A step takes 1 ms, and 1 us for each token and key."""

    bandwidth = 125 * bytes_read_by_a_step(read_config(SHAPES / "8b"), RandomWeights())

    @property
    def timer(self):
        plain = product_work(self.gpu, TOY_PRODUCTS, 1, None).bytes_moved
        return SimpleNamespace(
            samplers=lambda rows, width, settings: (100e-6 if settings.top_k else 400e-6, 1200e-6),
            op=lambda work: (150e-6 if work.bytes_moved == plain else 50e-6, 0.6 * self.bandwidth),
        )

    def steps(self, model, contexts, source=None):
        def mixed(slots, prompt_tokens=0):
            keys = sum(contexts[slot] for slot in slots)
            return SimpleNamespace(token_count=len(slots) + prompt_tokens, keys=keys)

        return SimpleNamespace(steady=mixed, mixed=mixed)

    def seconds(self, steps, step):
        return 1e-3 + 1e-6 * (step.token_count + step.keys)

    def drop_garbage(self):
        pass


@pytest.fixture
def known_findings(monkeypatch, tmp_path):
    crowd = ServingLoad(SHAPES / "0.5b", 10, 49, 100)
    sizes = Sizes(crowd=crowd, batch=10, short_context=99, layers=TOY_LAYERS, products=TOY_PRODUCTS)
    rates = {
        (sizes.solo, True): Rates(90, 100),
        (crowd, True): Rates(60_000, 490),
        (crowd, False): Rates(40_000, 300),
    }

    async def run_headrace(load, overlap=True):
        return rates[load, overlap]

    monkeypatch.setattr(table, "run_headrace", run_headrace)
    monkeypatch.setattr(table, "run_transformers", lambda load, _: {crowd: 24_000}[load])
    monkeypatch.setattr(table, "peer_has_flash_attention", lambda: False)
    site = KnownSite(HostGpu(0), sizes, tmp_path)
    rows = "crowd", "solo", "sampler", "long-context", "4-bit", "peer", "products", "layers"
    return [finding for row in rows for finding in MEASURES[row](site)]


def test_the_table_works_its_figures_out_from_the_measurements(known_findings):
    assert [finding.result for finding in known_findings] == [
        "60,000",
        "40,000, so the overlap gains 1.50x",
        "2.0% around steps of 2.00 ms; 40.0% without the overlap",
        "100.0 tokens/s, 80% of what 1,876 GB/s allows",
        "100 us, 12.0x the sort's speed (1,200 us)",
        "400 us, 3.0x the sort's speed (1,200 us)",
        "33.90 ms, 16.95x that of short ones alone (2.00 ms)",
        # 1 / 1.1 ms, of 125 tokens a second at 16 bits a weight, and so of 432 at 4.625 bits.
        "909.1 tokens/s, 210% of what 1,876 GB/s allows",
        "5,000 tokens/s, in a step of 2.00 ms",
        "666,667 tokens/s, in a step of 3.00 ms",
        "60,000, 2.50x transformers' 24,000 (its slow path: flash attention is not installed)",
        *["50 us, 60% of the bandwidth, 3.00x cuBLAS's speed on plain weights (150 us)"] * 6,
        *["50 us, 60% of the bandwidth"] * 2,
    ]


def test_the_targets_are_those_of_the_manual(known_findings):
    promised = [row[1] for row in MANUAL["gpu-report.md"].table("Measure").rows]
    printed = [finding.target for finding in known_findings if finding.target]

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
    monkeypatch, toys, overlap, in_flight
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
    rates = await serving.run_headrace(ServingLoad(toys.solo.model, 1, 4, 9), overlap=overlap)

    assert rates == pytest.approx(Rates(9 / (1 + 8 * 0.125), 1 / 0.125))
    assert device.most_in_flight == in_flight


@pytest.mark.kernels
def test_a_step_whose_rows_draw_no_token_is_not_timed(toys):
    class Broken(RandomWeights):
        def read(self, name, *shape):
            return super().read(name, *shape) * (torch.nan if name == "model.norm.weight" else 1)

    with poisoned_memory():
        steps = StepMaker(open_gpu(), read_config(toys.solo.model), Broken(), [2])
        with pytest.raises(RuntimeError, match="1 of a step's rows drew no token"):
            steps.steady([0])


def test_sort_based_peer_draws_from_the_same_tokens():
    torch.manual_seed(0)
    logits = torch.tensor([0.05, 0.4, 0.1, 0.3, 0.15]).log().repeat(300, 1)
    drawn = sample_by_sorting(logits, Settings(top_k=4, top_p=0.8))
    assert set(drawn.flatten().tolist()) == {1, 3, 4}


@pytest.mark.parametrize(
    ("shape", "billions"), [("0.5b", 0.5), ("8b", 8.0), ("moe", 8.1), ("hybrid", 7.1)]
)
def test_shapes_have_their_sizes_and_a_step_reads_what_one_token_needs(shape, billions):
    config = AutoConfig.from_pretrained(SHAPES / shape)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    read = sum(m.weight.numel() for m in model.modules() if isinstance(m, torch.nn.Linear))
    for name, weight in model.named_parameters():
        if ".experts." in name:
            read += weight[0].numel() * config.num_experts_per_tok
        elif name.endswith(".mlp.gate.weight"):
            read += weight.numel()

    assert round(model.num_parameters() / 1e9, 1) == billions
    assert bytes_read_by_a_step(read_config(SHAPES / shape), RandomWeights()) == 2 * read


@pytest.mark.parametrize("scheme", SCHEMES)
def test_random_codes_keep_activations_near_one(scheme):
    weights = RandomCodes(SCHEMES[scheme]).encoded("any", 5000, 1024).rows(range(4990, 5000))

    assert 0.3 < weights.values().norm(dim=1).mean() < 3


def test_the_made_up_tokenizer_has_text_for_the_whole_vocabulary(tmp_path):
    save_made_up_tokenizer(tmp_path, 1000)
    tokenizer = Tokenizer.load(tmp_path)

    assert tokenizer.size == 1000
    assert tokenizer.decode([257, 283, 999]) == " a aa abo"
