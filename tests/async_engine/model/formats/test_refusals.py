"""What cannot be read exactly is refused in one line that names it."""

import json

import anyio
import pytest
import torch
from safetensors.torch import load_file

from headrace import AsyncEngine
from headrace.model.config import describe
from tests.support.models import TINY, random_model, save_model
from tests.support.quantized_checkpoints import (
    AWQ,
    FP8,
    GPTQ,
    SAMPLES,
    W4A16,
    Sample,
    refusal,
    save,
)

QWEN_FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
BLOCKS = Sample(
    QWEN_FP8,
    (130, 256),
    "",
    {
        "weight": torch.ones(130, 256).to(torch.float8_e4m3fn),
        "weight_scale_inv": torch.ones(2, 2),
    },
)
MXFP4 = Sample(
    {"quant_method": "mxfp4"},
    (2, 4, 64),
    "",
    {
        "weight_blocks": torch.ones(2, 4, 2, 16, dtype=torch.uint8),
        "weight_scales": torch.ones(2, 4, 2, dtype=torch.uint8),
    },
)
ACTORDER = SAMPLES["compressed_tensors-0.12.2: W4A16"]
NEEDED = [
    pytest.param(sample, key, id=f"{sample.config['quant_method']} {key}")
    for sample in (AWQ, GPTQ, W4A16, FP8, BLOCKS, MXFP4)
    for key in sample.tensors
    if key != "bias"
] + [pytest.param(ACTORDER, "weight_g_idx", id="actorder")]


def with_weights(sample, **weights):
    return sample.config | {"config_groups": {"group_0": sample.group(**weights)}}


@pytest.mark.parametrize(("sample", "key"), NEEDED)
def test_missing_or_misshapen_tensor_is_named(tmp_path, sample, key):
    tensor = sample.tensors[key]
    assert f"lack module.{key}," in refusal(sample.values, tmp_path, {key: None})
    longer, wider = {key: torch.cat([tensor, tensor])}, {key: tensor.double()}
    assert f"module.{key} has shape" in refusal(sample.values, tmp_path, longer)
    assert f"module.{key} is torch.float64" in refusal(sample.values, tmp_path, wider)


@pytest.mark.parametrize(
    ("sample", "tensors", "settings", "named"),
    [
        (AWQ, {}, {"zero_point": False}, "module.qzeros has zero points"),
        (GPTQ, {}, {"checkpoint_format": "gptq_v2"}, "module.qzeros has zero points"),
        (GPTQ, {"g_idx": torch.zeros(64).int()}, {}, "module.g_idx does not make groups of 32"),
        (GPTQ, {"g_idx": torch.arange(64).int()}, {}, "module.g_idx does not make groups of 32"),
        (GPTQ, {"bias": torch.ones(64)}, {}, "hold module.bias"),
        (GPTQ, {"lora_A.weight": torch.ones(2, 64)}, {}, "hold module.lora_A.weight"),
        (GPTQ, {}, {"bits": 8, "dynamic": {"+:a": {"bits": 2}}}, "(16, 64); or else module.qw"),
        (AWQ, {}, {"group_size": 40}, "each group of 40 weights"),
        (AWQ, {"act.scales": torch.ones(32)}, {}, "hold module.act.scales"),
        (W4A16, {}, with_weights(W4A16, symmetric=True), "hold module.weight_zero_point"),
        (W4A16, {"weight_shape": torch.tensor([64, 60])}, {}, "weight_shape holds (64, 60)"),
        (W4A16, {"weight_global_scale": torch.ones(1)}, {}, "hold module.weight_global_scale"),
        (W4A16, {}, {"config_groups": None}, "module.weight is quantized, unlike"),
        (FP8, {"weight": torch.ones(13, 64)}, {}, "module.weight is torch.float32"),
        (FP8, {"weight": torch.ones(13, 64).to(torch.float8_e5m2)}, {}, "float8_e5m2"),
        (MXFP4._replace(shape=(2, 4, 70)), {}, {}, "has 70 inputs"),
        (
            SAMPLES["compressed_tensors-0.21.0: W4A8"],
            {"weight": torch.full((13, 64), -9, dtype=torch.int8)},
            {},
            "beyond the 4 bits",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_tensor_that_contradicts_the_config_is_named(tmp_path, sample, tensors, settings, named):
    assert named in refusal(sample.values, tmp_path, tensors, **settings)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method is 'bitsandbytes'"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "modelopt"),
        ({"bits": 4, "group_size": 64}, "names no quant_method"),
        ({"quant_method": ["awq"]}, "names no quant_method"),
        ("awq", "quantization_config is not valid"),
        (AWQ.config | {"version": "gemv"}, "version is 'gemv'"),
        (AWQ.config | {"version": "marlin"}, "marlin"),
        (AWQ.config | {"backend": "llm-awq"}, "llm-awq"),
        (AWQ.config | {"bits": 8}, "bits is 8"),
        (AWQ.config | {"group_size": "128"}, "group_size"),
        (GPTQ.config | {"checkpoint_format": "marlin"}, "checkpoint_format is 'marlin'"),
        (GPTQ.config | {"format": "gptq_p"}, "gptq_p"),
        (GPTQ.config | {"is_marlin_format": True}, "is_marlin_format"),
        (GPTQ.config | {"pack_dtype": "int16"}, "pack_dtype"),
        (GPTQ.config | {"rotation": "hadamard"}, "rotation"),
        (GPTQ.config | {"adapter": {"name": "lora"}}, "adapter"),
        (GPTQ.config | {"dynamic": {"+:.*mlp": {"bits": 5}}}, "bits is 5"),
        ({"quant_method": "gptq"}, "bits"),
        (QWEN_FP8 | {"fmt": "e5m2"}, "e5m2"),
        (QWEN_FP8 | {"expert_dtype": "fp4"}, "fp4"),
        (QWEN_FP8 | {"weight_scale_semantics": "inverse"}, "weight_scale_semantics"),
        (QWEN_FP8 | {"weight_block_size": [128, 0]}, "weight_block_size"),
        (W4A16.config | {"format": "nvfp4-pack-quantized"}, "nvfp4"),
        (W4A16.config | {"format": "marlin-24"}, "marlin-24"),
        (W4A16.config | {"format": "dense"}, "format is 'dense'"),
        (W4A16.config | {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        (W4A16.config | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (with_weights(W4A16, strategy="tensor_group"), "tensor_group"),
        (with_weights(W4A16, type="codebook"), "codebook"),
        (with_weights(W4A16, num_bits=1), "num_bits is 1"),
        (with_weights(FP8, num_bits=4), "num_bits is 4"),
        (with_weights(FP8, scale_dtype="torch.uint8"), "scale_dtype"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_setting_that_is_not_implemented_is_named(tmp_path, settings, named):
    raw = TINY | {"model_type": "llama", "quantization_config": settings}
    assert named in refusal(describe, tmp_path / "config.json", raw, None)


@pytest.mark.parametrize("key", ["quantization_config", "compression_config", "quantization"])
@pytest.mark.parametrize("is_inner", [False, True])
def test_settings_are_found_wherever_a_tool_puts_them(tmp_path, key, is_inner):
    settings = {key: {"quant_method": "hqq"}}
    raw = {"model_type": "gemma3"} | ({"text_config": settings} if is_inner else settings)
    assert "hqq" in refusal(describe, tmp_path / "config.json", raw, None)


async def start(folder):
    async with AsyncEngine(folder, device="reference"):
        pass


@pytest.mark.parametrize("is_said", [True, False], ids=["in the config", "in the tensors alone"])
@pytest.mark.parametrize(
    ("family", "settings"),
    [("olmo2", {}), ("granite", {"hidden_act": "gelu"})],
    ids=["other family", "other setting"],
)
def test_quantized_checkpoint_never_goes_to_transformers(tmp_path, family, settings, is_said):
    save_model(tmp_path, random_model(family, **settings))
    tensors, name = load_file(tmp_path / "model.safetensors"), "model.layers.0.mlp.up_proj.weight"
    tensors |= {name: tensors[name].to(torch.float8_e4m3fn), f"{name}_scale": torch.tensor(0.5)}
    save(tmp_path, tensors, {"quantization_config": {"quant_method": "fp8"}} if is_said else {})
    assert "quantized weights are read only for" in refusal(anyio.run, start, tmp_path)


def test_unknown_method_is_named_once(tmp_path):
    raw = TINY | {"model_type": "granite", "quantization_config": {"quant_method": "hqq"}}
    (tmp_path / "config.json").write_text(json.dumps(raw))
    assert refusal(anyio.run, start, tmp_path).count("hqq") == 1
