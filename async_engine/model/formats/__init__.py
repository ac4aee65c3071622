"""The quantized formats of safetensors checkpoints, by their `quant_method`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from headrace.errors import LoadError
from headrace.model.files import refuse_settings
from headrace.model.formats import awq, compressed_tensors, fp8, gptq, mxfp4
from headrace.model.formats.weight_format import WeightFormat

_METHODS: dict[str, Callable[[Path, dict[str, Any]], WeightFormat]] = {
    "awq": awq.describe,
    "compressed-tensors": compressed_tensors.describe,
    "fp8": fp8.describe,
    "gptq": gptq.describe,
    "mxfp4": mxfp4.describe,
}
# Early compressed-tensors wrote the second, and MLX writes the third.
_KEYS = ("quantization_config", "compression_config", "quantization")


def read_format(path: Path, raw: dict[str, Any]) -> WeightFormat | None:
    """`raw` has the settings of the config.json at `path`. None is plain weights."""
    configs = [config for config in (raw, raw.get("text_config")) if isinstance(config, dict)]
    found = [(key, config[key]) for config in configs for key in _KEYS if config.get(key)]
    if not found:
        return None
    key, value = found[0]
    try:
        settings = msgspec.convert(value, dict[str, Any])
        method = settings.get("quant_method")
        if not isinstance(method, str):
            raise LoadError(f"{path}: {key} names no quant_method, so its weights cannot be read")
        refuse_settings(path, settings, {"quant_method": tuple(_METHODS)})
        return _METHODS[method](path, settings)
    except msgspec.ValidationError as error:
        raise LoadError(f"{path}: {key} is not valid: {error}") from error
