"""A GGUF file's rotary settings and factors, as a config's `rope_parameters`."""

from typing import Any, Literal

from headrace.errors import LoadError
from headrace.model.gguf.file import read_floats
from headrace.model.gguf.settings import Count, Factor, GgufSettings, Size

_YARN = {
    "beta_fast": "yarn_beta_fast",
    "beta_slow": "yarn_beta_slow",
    "attn_factor": "yarn_attn_factor",
    "mscale_all_dim": "yarn_log_multiplier",
}


def plain_rope(theta: float) -> dict[str, Any]:
    return {"rope_type": "default", "rope_theta": theta}


def rope_parameters(settings: GgufSettings, head_dim: int) -> dict[str, Any]:
    rope = plain_rope(settings("rope.freq_base", Factor, 10_000.0))
    if (turned := settings("rope.dimension_count", Count, head_dim)) != head_dim:
        rope["partial_rotary_factor"] = _share(turned, head_dim)
    kind = settings("rope.scaling.type", Literal["none", "linear", "yarn", "longrope"], "linear")
    # The second key is from before there were several kinds.
    factor = settings("rope.scaling.factor", Factor, settings("rope.scale_linear", Factor, 0))
    if kind == "yarn":
        return rope | _yarn(settings) | {"factor": factor}
    if kind == "longrope" or "rope_factors_long.weight" in settings.file.tensors:
        return rope | _longrope(
            _factors(settings, "rope_factors_short", turned),
            _factors(settings, "rope_factors_long", turned),
            settings("rope.scaling.original_context_length", Size),
            settings("rope.scaling.attn_factor", Factor, 1.0),
        )
    if "rope_freqs.weight" in settings.file.tensors:
        factors = _factors(settings, "rope_freqs", turned)
        if settings.file.architecture == "gemma4":
            # The pairs that stand still have a huge factor.
            share = _share(2 * factors.count(1), head_dim)
            return rope | {"rope_type": "proportional", "partial_rotary_factor": share}
        # Llama 3's scaling is stored as a divisor for each frequency, which is what longrope takes.
        return rope | _longrope(factors, factors, settings("context_length", Size), 1.0)
    if kind == "linear" and factor not in (0, 1):
        return rope | {"rope_type": "linear", "factor": factor}
    return rope


def _yarn(settings: GgufSettings) -> dict[str, Any]:
    given = {name: settings(f"rope.scaling.{key}", Factor, None) for name, key in _YARN.items()}
    rope = {name: value for name, value in given.items() if value is not None}
    if "mscale_all_dim" in rope:
        rope["mscale"] = 1.0
    # Older files lack the setting, which gpt-oss alone turns off.
    truncate = settings("rope.scaling.yarn_truncate", bool, settings.file.architecture != "gpt-oss")
    original = settings("rope.scaling.original_context_length", Size)
    return rope | {
        "rope_type": "yarn",
        "original_max_position_embeddings": original,
        "truncate": truncate,
    }


def _longrope(short: list[float], long: list[float], original: int, scale: float) -> dict[str, Any]:
    return {
        "rope_type": "longrope",
        "short_factor": short,
        "long_factor": long,
        "original_max_position_embeddings": original,
        "attention_factor": scale,
        "factor": 1.0,  # It only stands in for `attention_factor`, but transformers asks for it.
    }


def _factors(settings: GgufSettings, module: str, turned: int) -> list[float]:
    tensor = settings.file.tensor(name := f"{module}.weight")
    if tensor.shape != (shape := (turned // 2,)):
        raise LoadError(
            f"{settings.file.path}: {name} has shape {tensor.shape} but the settings say {shape}"
        )
    return read_floats(tensor).tolist()


def _share(turned: int, head_dim: int) -> float:
    # The product with `head_dim` is rounded down, so it must not fall just short.
    return (turned + 0.25) / max(head_dim, 1)
