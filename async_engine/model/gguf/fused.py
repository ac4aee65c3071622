"""Takes apart the tensors that the converter joined and that a family reads one by one."""

import math
from dataclasses import replace

from headrace.model.gguf.file import GgufFile
from headrace.model.gguf.header import GgufTensor


def unfused(file: GgufFile) -> dict[str, GgufTensor]:
    """The file's tensors, with each fused one's parts in its place."""
    tensors = {}
    for name, tensor in file.tensors.items():
        module, _, kind = name.rpartition(".")
        layer, _, module = module.rpartition(".")
        # A bias has one dimension, which counts outputs.
        axis = max(len(tensor.shape) - 2, 0)
        sizes = _sizes(file, layer, module, tensor.shape[axis])
        if not sizes or min(sizes.values()) < 1 or sum(sizes.values()) != tensor.shape[axis]:
            tensors[name] = tensor
            continue
        whole = tensor.size_in_bytes // math.prod(tensor.shape[:axis])
        start = tensor.start
        for part, outputs in sizes.items():
            size = whole * outputs // tensor.shape[axis]
            shape = (*tensor.shape[:axis], outputs, *tensor.shape[axis + 1 :])
            tensors[f"{layer}.{part}.{kind}"] = replace(
                tensor, start=start, shape=shape, gap=whole - size
            )
            start += size
    return tensors


def _sizes(file: GgufFile, layer: str, module: str, outputs: int) -> dict[str, int]:
    match module:
        case "ffn_gate_up_exps":
            return dict.fromkeys(("ffn_gate_exps", "ffn_up_exps"), outputs // 2)
        case "ssm_beta_alpha":
            return dict.fromkeys(("ssm_beta", "ssm_alpha"), outputs // 2)
        case "attn_qkv_gate":
            gates = file.tensor(f"{layer}.ssm_out.weight").shape[-1]
            return {"attn_qkv": outputs - gates, "attn_gate": gates}
        # Phi-3 and the delta rule have theirs joined in the checkpoint too.
        case "attn_qkv" if file.architecture != "phi3" and f"{layer}.ssm_a" not in file.tensors:
            queries = file.tensor(f"{layer}.attn_output.weight").shape[-1]
            if file.architecture.startswith("qwen35"):
                queries *= 2  # Each has a gate.
            keys = (outputs - queries) // 2
            return {"attn_q": queries, "attn_k": keys, "attn_v": keys}
    return {}
