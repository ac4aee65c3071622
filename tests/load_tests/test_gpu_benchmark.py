"""The GPU benchmark, rehearsed at toy sizes. No figure is judged."""

import re

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, ContinuousBatchingConfig

from headrace.backends.cuda.runner import CudaRunner
from headrace.load_tests.gpu.kernels import KernelTimer, sample_by_sorting
from headrace.load_tests.gpu.serving import SHAPES, Load, bytes_read_by_a_step
from headrace.load_tests.gpu.table import Sizes, measure
from headrace.sampler.settings import Settings
from tests.support.gpu import ON_CARD, open_gpu, poisoned_memory, use_stand_in
from tests.support.models import TINY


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
    loads = Load(toy_model, 1, 2, 5), Load(toy_model, 2, 2, 8)
    sizes = Sizes((2, 500), 1 << 20, 1, *loads, {"continuous_batching_config": batching})

    rows = list(measure(open_gpu(), sizes))

    assert [target for _, _, target in rows] == [
        "<= 200 us, >= 8x",
        "",
        ">= 80%",
        "< 3%",
        ">= 1.5x",
    ]
    assert all(re.match(r"-?\d", result) for _, result, _ in rows)


@pytest.mark.kernels
def test_timed_step_draws_a_token_for_every_stream(monkeypatch, toy_model):
    sample, landings = CudaRunner.sample, []

    def noting(*args):
        landings.append(sample(*args))
        return landings[-1]

    monkeypatch.setattr(CudaRunner, "sample", noting)
    with poisoned_memory():
        KernelTimer(open_gpu(), 1 << 20, 1).decode_step(Load(toy_model, 2, 2, 8), Settings())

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
