"""Each format gives exactly the weights that its own library reads from the same tensors."""

from types import SimpleNamespace

import pytest
import torch
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from headrace.model.checkpoint import Checkpoint
from tests.async_engine.model.formats.samples.make import digest
from tests.support.quantized_checkpoints import AWQ, FP8, GPTQ, NAME, SAMPLES, W4A16, Sample, save


@pytest.mark.parametrize("sample", SAMPLES.values(), ids=SAMPLES)
def test_any_rows_have_the_values_that_the_library_unpacks(tmp_path, sample):
    whole = sample.values(tmp_path)
    assert digest(whole) == sample.digest

    encoded = sample.open(tmp_path).encoded(NAME, *sample.shape)
    last = sample.rows
    for picked in (range(3, 12), range(9, last, 2), range(last - 1, last)):
        rows = encoded.rows(picked)
        assert torch.equal(rows.values(encoded.order), whole[list(picked)])
        assert rows.scheme == encoded.scheme
        assert rows.codes.dtype == torch.uint8
        assert int(rows.codes.max()) < 2**rows.scheme.bits
        for level, factors in zip(rows.scheme.levels, rows.levels, strict=True):
            steps = 0 if factors.steps is None else factors.steps.nbytes
            assert factors.blocks.dtype == level.dtype
            size = len(picked) * level.bytes_in_a_row(sample.shape[-1])
            assert factors.blocks.nbytes + steps == size


@pytest.mark.parametrize(
    ("name", "bits", "has_offsets", "is_reordered"),
    [
        ("autoawq-0.2.9: wide", 4, True, False),
        ("auto_gptq-0.7.1: square desc_act", 4, False, True),
        ("auto_gptq-0.7.1: row", 4, True, False),
        ("auto_gptq-0.7.1: 8 bits", 8, False, False),
        ("gptqmodel-7.7.0: v1, 2 bits", 4, True, False),
        ("gptqmodel-7.7.0: v2, groups of 16", 6, True, False),
        ("compressed_tensors-0.12.2: W4A16", 4, False, True),
        ("compressed_tensors-0.21.0: W4A16", 4, False, False),
        ("compressed_tensors-0.21.0: W4A8", 4, False, False),
        ("compressed_tensors-0.21.0: W5A16", 5, True, False),
    ],
)
def test_the_form_is_no_larger_than_it_must_be(tmp_path, name, bits, has_offsets, is_reordered):
    encoded = SAMPLES[name].open(tmp_path).encoded(NAME, *SAMPLES[name].shape)
    assert encoded.scheme.bits == bits
    assert (encoded.scheme.offset is not None) == has_offsets
    assert (encoded.order is not None) == is_reordered


def test_symmetric_awq_has_no_offsets(tmp_path):
    eights = {"qzeros": torch.full_like(AWQ.tensors["qzeros"], 0x88888888 - 2**32)}
    source = AWQ.open(tmp_path, eights, zero_point=False)
    assert source.encoded(NAME, *AWQ.shape).scheme.offset is None
    symmetric = AWQ.values(tmp_path, eights, zero_point=False)
    assert torch.equal(symmetric, AWQ.values(tmp_path, eights, zero_point=True))


def test_gptq_module_with_settings_of_its_own(tmp_path):
    sample = SAMPLES["gptqmodel-7.7.0: v1, 8 bits"]
    own = {"bits": 8, "group_size": 32}
    dynamic = {"-:lm_head": {}, "+:other": own, "+:module": own | {"sym": False}}
    values = sample.values(tmp_path, bits=4, group_size=64, sym=True, dynamic=dynamic)
    assert digest(values) == sample.digest


@pytest.mark.parametrize("name", ["square W4A16", "W4A16", "W8A16", "W8A8", "FP8 by channel"])
def test_compressed_tensors_with_a_format_for_each_group(tmp_path, name):
    samples = [each for key, each in SAMPLES.items() if key.startswith("compressed_tensors")]
    groups = {str(i): s.group() | {"format": s.config["format"]} for i, s in enumerate(samples)}
    groups["attention"] = {"targets": ["LlamaAttention"], "weights": None}
    sample = SAMPLES[f"compressed_tensors-0.21.0: {name}"]
    values = sample.values(tmp_path, config_groups=groups, format="mixed-precision")
    assert digest(values) == sample.digest


def test_settings_and_tensors_that_leave_the_weights_alone(tmp_path):
    idle = {name: torch.ones(1) for name in ("input_scale", "input_zero_point", "k_scale")}
    idle["weight_g_idx"] = torch.full((64,), -1, dtype=torch.int32)
    settings = {
        "sparsity_config": {"format": "dense", "sparsity_structure": "2:4"},
        "transform_config": {},
        "kv_cache_scheme": {"num_bits": 8, "type": "float"},
        "quantization_status": "frozen",
    }
    assert digest(W4A16.values(tmp_path, idle, **settings)) == W4A16.digest


def test_gptq_without_desc_act_needs_no_group_indexes(tmp_path):
    sample = SAMPLES["gptqmodel-7.7.0: v1"]
    assert digest(sample.values(tmp_path, {"g_idx": None})) == sample.digest


def test_stored_group_indexes_outrank_the_config(tmp_path):
    assert digest(GPTQ.values(tmp_path, desc_act=False)) == GPTQ.digest


def test_autofp8_names_no_block_and_has_one_scale(tmp_path):
    sample = FP8._replace(config={"quant_method": "fp8", "activation_scheme": "static"})
    scalars = {"weight_scale": FP8.tensors["weight_scale"][0], "input_scale": torch.tensor(2.0)}
    assert digest(sample.values(tmp_path, scalars)) == FP8.digest


@pytest.mark.parametrize(
    ("shape", "block", "is_said"),
    [
        ((256, 384), [128, 128], True),
        ((256, 384), [128, 128], False),
        ((40, 72), None, True),
        ((3, 32, 128), [16, 64], True),
        ((3, 8, 40), None, True),
    ],
    ids=str,
)
def test_fp8_has_the_values_that_transformers_unpacks(tmp_path, shape, block, is_said):
    quantizer = SimpleNamespace(quantization_config=SimpleNamespace(weight_block_size=block))
    quantizer.quantization_config.scale_fmt = "float"
    weights = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    packed = Fp8Quantize(quantizer).convert({NAME: [weights]})
    tensors = {name.removeprefix("module."): tensor for name, tensor in packed.items()}
    expected = Fp8Dequantize(quantizer).convert(tensors)["weight"]
    assert tensors["weight"].dtype == torch.float8_e4m3fn

    config = {"quant_method": "fp8"} | ({"weight_block_size": block} if is_said else {})
    values = Sample(config, shape, "", tensors).values(tmp_path)
    assert torch.equal(values, expected.flatten(0, -2))


def test_mxfp4_has_the_values_that_transformers_unpacks_at_every_exponent(tmp_path):
    generator = torch.Generator().manual_seed(0)
    blocks = torch.randint(256, (3, 28, 3, 16), generator=generator, dtype=torch.uint8)
    exponents = torch.arange(252, dtype=torch.uint8).view(3, 28, 3)
    expected = convert_moe_packed_tensors(blocks, exponents, dtype=torch.float32).mT.flatten(0, 1)

    tensors = {"stack_blocks": blocks, "stack_scales": exponents}
    save(tmp_path, tensors, {"quantization_config": {"quant_method": "mxfp4"}})
    encoded = Checkpoint(tmp_path, lambda _: None).encoded("stack", 3, 28, 96)
    assert torch.equal(encoded.rows(range(84)).values(), expected)
    assert torch.equal(encoded.rows(range(29, 56, 2)).values(), expected[29:56:2])
