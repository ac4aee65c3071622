"""A GGUF file's settings for its architecture, each within the bounds that a real model keeps."""

from typing import Annotated, Any

from msgspec import Meta

from headrace.errors import LoadError
from headrace.model.gguf.file import GgufFile

# A description is built before any tensor is looked at, and it grows with these.
Count = Annotated[int, Meta(ge=0, le=2**12)]
Size = Annotated[int, Meta(ge=0, le=2**24)]
Factor = Annotated[float, Meta(ge=0, le=1e30)]


class GgufSettings:
    def __init__(self, file: GgufFile) -> None:
        self.file = file
        self.draft_layers: int = self("nextn_predict_layers", Count, 0)
        self.layers: int = self("block_count", Count) - self.draft_layers
        if self.layers < 1:
            raise LoadError(f"{file.path}: {file.architecture}.block_count leaves no layers")
        for index in range(self.layers):
            file.tensor(f"blk.{index}.attn_norm.weight")

    def __call__(self, key: str, kind: Any, default: Any = ...) -> Any:
        return self.file.get(f"{self.file.architecture}.{key}", kind, default)

    def by_layer(self, key: str, kind: Any, default: Any = ...) -> list[Any]:
        """The file has one value for all layers, or one for each."""
        each = Annotated[list[kind], Meta(min_length=self.layers)]
        value = self(key, kind | each, default)
        return value[: self.layers] if isinstance(value, list) else [value] * self.layers

    def has(self, tensor: str) -> bool:
        """Whether any layer has it."""
        return any(f"blk.{index}.{tensor}" in self.file.tensors for index in range(self.layers))
