"""Checkpoints made of the matrices that the quantization libraries themselves packed."""

import copy
import json
from pathlib import Path
from typing import NamedTuple

import pytest
from safetensors import safe_open
from safetensors.torch import save_file

from headrace.errors import LoadError
from headrace.model.checkpoint import Checkpoint

NAME = "module.weight"
_FOLDER = Path(__file__).parents[1] / "async_engine/model/formats/samples"


class Sample(NamedTuple):
    config: dict
    shape: list[int]
    digest: str
    tensors: dict

    def named(self, module):
        return {f"{module}.{key}": tensor.clone() for key, tensor in self.tensors.items()}

    def open(self, folder, tensors=None, **settings):
        """As the matrix NAME, with these changes. A tensor that is None is left out."""
        changed = {
            f"module.{key}": tensor for key, tensor in (self.tensors | (tensors or {})).items()
        }
        save(folder, changed, {"quantization_config": self.config | settings})
        return Checkpoint(folder, lambda _: None)

    def values(self, folder, tensors=None, **settings):
        source = self.open(folder, tensors, **settings)
        encoded = source.encoded(NAME, *self.shape)
        values = encoded.rows(range(self.rows)).values(encoded.order)
        source.finish(())
        return values

    @property
    def rows(self):
        return self.shape[-2] * (self.shape[0] if len(self.shape) == 3 else 1)

    def group(self, **weights):
        """compressed-tensors' group of settings, with these changes."""
        group = copy.deepcopy(self.config["config_groups"]["group_0"])
        group["weights"] |= weights
        return group


def _samples():
    for path in sorted(_FOLDER.glob("*.safetensors")):
        file = safe_open(path, framework="pt")
        for name, note in sorted(file.metadata().items()):
            keys = [key for key in file.offset_keys() if key.startswith(f"{name}/")]
            tensors = {key.partition("/")[2]: file.get_tensor(key) for key in keys}
            yield f"{path.stem}: {name}", Sample(**json.loads(note), tensors=tensors)


SAMPLES = dict(_samples())
AWQ = SAMPLES["autoawq-0.2.9: wide"]
GPTQ = SAMPLES["auto_gptq-0.7.1: square desc_act"]
W4A16 = SAMPLES["compressed_tensors-0.21.0: square W4A16"]
FP8 = SAMPLES["compressed_tensors-0.21.0: FP8 by tensor"]


def save(folder, tensors, settings):
    """The settings are added to any config.json that is there."""
    folder.mkdir(exist_ok=True)
    kept = {name: t.contiguous().clone() for name, t in tensors.items() if t is not None}
    # A new file, since tensors of the old one may still be mapped.
    (folder / "model.safetensors").unlink(missing_ok=True)
    save_file(kept, folder / "model.safetensors")
    path = folder / "config.json"
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | settings))


def refusal(function, *arguments, **settings):
    with pytest.raises(LoadError) as caught:
        function(*arguments, **settings)
    assert "\n" not in str(caught.value)
    return str(caught.value)
