"""Has a quantization library pack small matrices and unpack them again, and saves both results.

Usage: python make.py LIBRARY, with that release of it installed. The releases do not go together.
A sample has the library's tensors, its config, and a digest of the weights that it read from them.
"""

import hashlib
import json
import sys
import types
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import save_file

WIDE, SQUARE = (32, 96), (64, 64)


def digest(weights):
    """Adding 0 gives zeros one sign."""
    return hashlib.sha256((weights.float() + 0.0).contiguous().numpy().tobytes()).hexdigest()[:16]


def random_linear(shape):
    linear = torch.nn.Linear(shape[1], shape[0], bias=False).requires_grad_(False)
    linear.weight.normal_(std=0.15).mul_(0.5 + torch.rand(shape[0], 1))
    return linear


def without_its_init(name):
    """The package's own imports need an older transformers, and its packing code does not."""
    package = types.ModuleType(name)
    package.__path__ = find_spec(name).submodule_search_locations
    sys.modules[name] = package


def autoawq():
    without_its_init("awq")
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    for name, shape, group in [("square", SQUARE, 32), ("wide", WIDE, 32), ("row", WIDE, -1)]:
        linear, size = random_linear(shape), group if group > 0 else shape[1]
        scales, zeros = rounded(linear, 4, torch.arange(shape[1]) // size, symmetric=False)
        scales, zeros = scales.T.contiguous(), zeros.T.contiguous()
        packed = WQLinear_GEMM.from_linear(linear, 4, size, scales=scales, zeros=zeros)
        weights = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, size).T
        config = {"quant_method": "awq", "bits": 4, "group_size": group, "version": "gemm"}
        yield name, config | {"zero_point": True}, packed.state_dict(), weights, linear


def rounded(linear, bits, groups, symmetric):
    """Puts the weights on a grid, and gives its scales and zero points as [output, group]."""
    top = 2**bits - 1
    parts = [linear.weight[:, groups == group] for group in groups.unique()]
    low = torch.stack([part.amin(1).clamp(max=0) for part in parts], 1)
    high = torch.stack([part.amax(1).clamp(min=0) for part in parts], 1)
    scales = ((2 * high.maximum(-low) if symmetric else high - low) / top).half().float()
    zeros = torch.full_like(low, (top + 1) / 2) if symmetric else (-low / scales).round()
    codes = (linear.weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, top)
    linear.weight.copy_((codes - zeros[:, groups]) * scales[:, groups])
    return scales, zeros


def auto_gptq():
    without_its_init("auto_gptq")
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear
    from auto_gptq.quantization import GPTQ

    for name, shape, bits, group, sym, desc_act in [
        ("square desc_act", SQUARE, 4, 32, True, True),
        ("short last group, desc_act", WIDE, 4, 64, False, True),
        ("row", WIDE, 4, -1, False, True),
        ("8 bits", WIDE, 8, 32, True, False),
        ("3 bits", WIDE, 3, 32, False, False),
    ]:
        linear = random_linear(shape)
        solver = GPTQ(linear)
        solver.quantizer.configure(bits, perchannel=True, sym=sym)
        solver.add_batch(torch.randn(4096, shape[1]), None)
        with mock.patch("torch.cuda.synchronize"):
            scales, zeros, groups = solver.fasterquant(32, group_size=group, actorder=desc_act)
        packed = QuantLinear(bits, group, shape[1], shape[0], bias=True)
        packed.pack(linear, scales, zeros, groups)
        packed.scales = packed.scales.half()
        tensors = packed.state_dict()
        weights = packed.float()(torch.eye(shape[1])).T
        config = {"quant_method": "gptq", "bits": bits, "group_size": group, "sym": sym}
        yield name, config | {"desc_act": desc_act}, tensors, weights, linear


def gptqmodel():
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.quantization import QuantizeConfig
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    for name, bits, group, sym, stored in [
        ("v1", 4, 32, False, "gptq"),
        ("v1, 2 bits", 2, 32, False, "gptq"),
        ("v1, 3 bits", 3, 32, False, "gptq"),
        ("v1, 8 bits", 8, 32, False, "gptq"),
        ("v2, groups of 16", 4, 16, False, "gptq_v2"),
        ("v2, symmetric", 4, 32, True, "gptq_v2"),
    ]:
        linear, groups = random_linear(WIDE), torch.arange(WIDE[1], dtype=torch.int32) // group
        # These rows have the least and the greatest zero point.
        linear.weight[[3, 7]] = linear.weight[[3, 7]].abs()
        linear.weight[5] = -linear.weight[5].abs()
        scales, zeros = rounded(linear, bits, groups, sym)
        packed = TorchLinear(bits, group, sym, False, WIDE[1], WIDE[0])
        packed.pack_original(linear, scales, zeros, groups)
        packed.scales = packed.scales.float()
        weights = super(TorchLinear, packed).dequantize_weight().T
        packed.scales = packed.scales.half()
        config = QuantizeConfig(bits=bits, group_size=group, sym=sym, format=stored)
        if stored == "gptq":
            convert_gptq_v2_to_v1_format_module(packed, config)
        settings = {key: value for key, value in config.to_dict().items() if key != "meta"}
        yield name, settings, packed.state_dict(), weights, linear


def compressed_tensors():
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme

    groups = {"num_bits": 4, "strategy": "group", "group_size": 32}
    channels, free = {"strategy": "channel"}, {"symmetric": False}
    fp8 = {"type": "float"}
    for name, shape, stored, settings in [
        ("square W4A16", SQUARE, "pack", groups | free),
        ("W4A16", WIDE, "pack", groups | {"actorder": "weight"}),
        ("W4A16 by channel", (13, 100), "pack", channels | free | {"num_bits": 4}),
        ("W4A16 stack", (3, 12, 64), "pack", groups | free),
        ("W3A16", (13, 100), "pack", channels | free | {"num_bits": 3}),
        ("W5A16", (13, 64), "pack", groups | free | {"num_bits": 5}),
        ("W7A16", (13, 64), "pack", groups | {"num_bits": 7}),
        ("W8A16", (13, 64), "pack", groups | free | {"num_bits": 8}),
        ("W8A8", (13, 64), "int", channels),
        ("W8A8 by tensor", (13, 64), "int", {"strategy": "tensor"} | free),
        ("W4A8", (13, 64), "int", groups),
        ("FP8 by tensor", (13, 64), "float", fp8 | {"strategy": "tensor"}),
        ("FP8 by channel", (13, 64), "float", fp8 | channels),
        (
            "FP8 by block",
            (13, 80),
            "float",
            fp8 | {"strategy": "block", "block_structure": [8, 32]},
        ),
    ]:
        stored = f"{stored}-quantized"
        scheme = QuantizationScheme(targets=["Linear"], weights=settings)
        linear = random_linear(shape[-2:])
        linear.weight.data = torch.stack([random_linear(shape[-2:]).weight for _ in range(3)])
        linear.weight.data = linear.weight.data if len(shape) == 3 else linear.weight[0]
        compressor = BaseCompressor.get_value_from_registry(stored)
        tensors = compressor.compress(calibrated(linear.weight, scheme.weights), scheme)
        weights = compressor.decompress(tensors, scheme)["weight"]
        tensors["weight_scale"] = tensors["weight_scale"].bfloat16()
        yield name, compressed_config(scheme, stored), tensors, weights, linear


def compressed_tensors_with_actorder():
    """Later releases cannot write these."""
    from compressed_tensors.compressors import PackedQuantizationCompressor
    from compressed_tensors.quantization import QuantizationScheme

    settings = {"num_bits": 4, "group_size": 32, "actorder": "group"}
    scheme = QuantizationScheme(targets=["Linear"], weights=settings)
    linear, order = random_linear(WIDE), torch.randperm(WIDE[1])
    groups = (order.argsort() // 32).int()
    _, scales, zeros = calibrated(linear.weight[:, order], scheme.weights).values()
    compressor = PackedQuantizationCompressor()
    tensors = compressor.compress_weight(linear.weight, scales, scheme.weights, zeros, groups)
    tensors |= {"weight_scale": scales, "weight_g_idx": groups}
    weights = compressor.decompress_weight(tensors, scheme.weights)
    tensors |= {"weight_scale": scales.bfloat16(), "weight_zero_point": zeros}
    yield "W4A16", compressed_config(scheme, "pack-quantized"), tensors, weights, linear


def calibrated(weight, args):
    from compressed_tensors.quantization.utils import calculate_qparams

    *_, outputs, inputs = weight.shape
    height, width = args.block_structure or (1, args.group_size or inputs)
    block = (outputs if args.strategy == "tensor" else height), width
    high, low = (
        torch.nn.functional.max_pool2d(each[None], block, ceil_mode=True)[0]
        for each in (weight, -weight)
    )
    scales, zeros = calculate_qparams(-low, high, args)
    if args.strategy == "tensor":
        scales, zeros = scales.view(1), zeros.view(1)
    return {"weight": weight, "weight_scale": scales.bfloat16().float(), "weight_zero_point": zeros}


def compressed_config(scheme, stored):
    from compressed_tensors.quantization import QuantizationConfig

    config = QuantizationConfig(
        config_groups={"group_0": scheme}, format=stored, quantization_status="compressed"
    )
    return config.model_dump(mode="json", exclude_none=True)


LIBRARIES = {
    "autoawq-0.2.9": autoawq,
    "auto_gptq-0.7.1": auto_gptq,
    "gptqmodel-7.7.0": gptqmodel,
    "compressed_tensors-0.21.0": compressed_tensors,
    "compressed_tensors-0.12.2": compressed_tensors_with_actorder,
}

if __name__ == "__main__":
    library = sys.argv[1]
    package, release = library.split("-")
    assert version(package) == release
    torch.manual_seed(0)
    saved, notes = {}, {}
    for name, config, tensors, weights, linear in LIBRARIES[library]():
        assert (weights - linear.weight).norm() < 0.3 * linear.weight.norm(), name
        saved |= {f"{name}/{key}": tensor.contiguous().clone() for key, tensor in tensors.items()}
        note = {"config": config, "shape": weights.shape, "digest": digest(weights)}
        notes[name] = json.dumps(note, separators=(",", ":"))
    save_file(saved, Path(__file__).with_name(f"{library}.safetensors"), notes)
