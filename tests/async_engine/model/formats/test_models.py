"""Whole quantized checkpoints, against transformers on the same values as plain weights."""

import random
import re
import sys

import psutil
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from headrace.model.checkpoint import Checkpoint
from headrace.model.config import read_config
from headrace.model.weights import load_weights, weight_bytes
from tests.support.devices import all_logits, open_backend, random_tokens, read_model, row_errors
from tests.support.models import TINY, random_model, randomized, tiny_settings
from tests.support.quantized_checkpoints import AWQ, GPTQ, SAMPLES, W4A16, save
from tests.support.samplers import RUNNABLE_SETS

TOKENS = random_tokens(24, 64)
SQUARE = {"intermediate_size": 64, "num_key_value_heads": 4}
PACKED = {"AWQ": SAMPLES["autoawq-0.2.9: square"], "GPTQ": GPTQ, "W4A16": W4A16}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "head_dim": 8}


def assert_same_logits(folder, model, replace, config):
    """`replace` takes a tensor's name and values, and may give tensors and what they stand for."""
    plain, quantized = folder / "plain", folder / "quantized"
    model.save_pretrained(plain)
    model.config.save_pretrained(quantized)
    widened, packed = {}, {}
    for name, tensor in load_file(plain / "model.safetensors").items():
        stored, widened[name] = replace(name, tensor) or ({name: tensor}, tensor)
        packed |= stored
    assert len(packed) > len(widened)
    save(plain, widened, {})
    save(quantized, packed, {"quantization_config": config})

    with torch.no_grad():
        theirs = type(model).from_pretrained(plain, attn_implementation="eager")
        expected = theirs(input_ids=torch.tensor([TOKENS])).logits[0]
    with open_backend("reference", *read_model(quantized)) as run:
        assert row_errors(all_logits(run, [TOKENS])[0], expected).max() < 5e-5
    # The native kernels round their inputs, which may also give a token other experts.
    with open_backend(RUNNABLE_SETS[0], *read_model(quantized)) as run:
        assert row_errors(all_logits(run, [TOKENS])[0], expected).median() < 0.05


@pytest.mark.parametrize("sample", PACKED.values(), ids=PACKED)
@pytest.mark.parametrize(
    ("family", "settings"),
    [("qwen2", {}), ("qwen3_moe", {"moe_intermediate_size": 64}), ("llama", {"vocab_size": 64})],
    ids=["biases", "experts", "tied head"],
)
def test_packed_integers(tmp_path, sample, family, settings):
    model = random_model(family, **SQUARE | settings)
    model.config.tie_word_embeddings = family == "llama"
    scale_name = "weight_scale" if sample is W4A16 else "scales"

    def replace(name, tensor):
        # One module of a joined matrix stays plain too.
        if tensor.shape != (64, 64) or "embed" in name or "0.self_attn.k_proj" in name:
            return None
        scales = sample.tensors[scale_name] * random.Random(name).uniform(0.5, 1.5)
        own = sample._replace(tensors=sample.tensors | {scale_name: scales})
        stored = own.named(name.removesuffix(".weight"))
        if family == "qwen2" and "self_attn" in name:
            stored.pop(name.replace("weight", "bias"), None)
        return stored, own.values(tmp_path / "sample")

    assert_same_logits(tmp_path, model, replace, sample.config)


def to_fp8(name, tensor, block, suffix):
    """`block` is (outputs, inputs), and need not divide the matrix."""
    largest = torch.nn.functional.max_pool2d(tensor.abs()[None], block, ceil_mode=True)[0]
    scales = largest / 448
    spread = scales.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
    spread = spread[..., : tensor.shape[-2], : tensor.shape[-1]]
    codes = (tensor / spread).to(torch.float8_e4m3fn)
    return {name: codes, name + suffix: scales.squeeze()}, codes.float() * spread


@pytest.mark.parametrize(
    "family", ["phi3", "mixtral", "granitemoe", "qwen3_5_moe_text", "gemma4_text"]
)
def test_fp8_blocks_in_joined_modules_and_in_stacks(tmp_path, family):
    def replace(name, tensor):
        if (
            tensor.ndim > 1
            and "layers" in name
            and not re.search(r"router|gate\.|conv|_[ab]\.", name)
        ):
            return to_fp8(name, tensor, (16, 32), "_scale_inv")

    config = {"quant_method": "fp8", "weight_block_size": [16, 32]}
    assert_same_logits(tmp_path, random_model(family), replace, config)


def test_multimodal_fp8_with_a_scale_for_each_tensor(tmp_path):
    text = {"model_type": "ministral3"} | tiny_settings("ministral3")
    vision = VISION | {"num_hidden_layers": 1}
    whole = AutoConfig.for_model("mistral3", text_config=text, vision_config=vision)

    def replace(name, tensor):
        if name.endswith("_proj.weight"):
            stored, values = to_fp8(name, tensor, tensor.shape, "_scale_inv")
            return stored | {name.replace("weight", "activation_scale"): torch.tensor(0.1)}, values

    config = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    model = randomized(AutoModelForImageTextToText.from_config(whole))
    assert_same_logits(tmp_path, model, replace, config)


def test_gpt_oss_in_mxfp4(tmp_path):
    generator = torch.Generator().manual_seed(0)

    def replace(name, tensor):
        if tensor.ndim == 3:
            experts, inputs, outputs = tensor.shape
            grid = experts, outputs, inputs // 32
            blocks = torch.randint(256, (*grid, 16), generator=generator, dtype=torch.uint8)
            scales = torch.randint(121, 124, grid, generator=generator, dtype=torch.uint8)
            values = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
            return {f"{name}_blocks": blocks, f"{name}_scales": scales}, values

    model = random_model("gpt_oss", intermediate_size=96)
    assert_same_logits(tmp_path, model, replace, {"quant_method": "mxfp4"})


@pytest.fixture(scope="module")
def large_awq(tmp_path_factory):
    """Nearly all of its 20 MB are quantized, in the usual groups of 128."""
    folder = tmp_path_factory.mktemp("awq")
    sizes = {
        "hidden_size": 512,
        "intermediate_size": 2048,
        "num_hidden_layers": 12,
        "head_dim": 128,
    }
    config = AutoConfig.for_model("llama", **TINY | sizes)
    config.save_pretrained(folder)
    with torch.device("meta"):
        shapes = AutoModelForCausalLM.from_config(config).state_dict()
    tensors = {}
    for name, weight in shapes.items():
        if name.endswith("_proj.weight"):
            module, (outputs, inputs) = name.removesuffix(".weight"), weight.shape
            tensors[f"{module}.qweight"] = torch.ones(inputs, outputs // 8, dtype=torch.int32)
            tensors[f"{module}.qzeros"] = torch.ones(inputs // 128, outputs // 8, dtype=torch.int32)
            tensors[f"{module}.scales"] = torch.ones(inputs // 128, outputs, dtype=torch.float16)
        else:
            tensors[name] = torch.ones(weight.shape, dtype=torch.float16)
    save(folder, tensors, {"quantization_config": AWQ.config | {"group_size": 128}})
    return folder / "model.safetensors"


def test_awq_takes_little_more_than_its_file_and_is_measured_unread(large_awq):
    reports = []
    source = Checkpoint(large_awq.parent, reports.append)
    size = weight_bytes(read_config(large_awq.parent), source, plain_bytes=2)
    assert 1 < size / large_awq.stat().st_size < 1.1
    assert reports == []


class Discarding:
    def vector(self, values):
        return values

    def piece(self, piece, slabs, bias):
        for _ in slabs:
            pass


def test_progress_counts_packed_tensors_and_their_pages_do_not_pile_up(large_awq):
    done, resident = [], []

    def report(progress):
        done.append(progress.done)
        if len(done) % 25 == 0 and sys.platform == "linux":
            maps = psutil.Process().memory_maps()
            resident.append(sum(each.rss for each in maps if each.path == str(large_awq)))

    load_weights(read_config(large_awq.parent), Checkpoint(large_awq.parent, report), Discarding())
    size = large_awq.stat().st_size
    assert done == sorted(set(done))
    assert 0.99 * size < done[-2] < done[-1] == size
    assert max(resident, default=0) < size / 3
