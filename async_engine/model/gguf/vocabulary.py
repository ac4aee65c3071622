"""A GGUF file's tokens, and which of them end a reply."""

from enum import IntEnum
from typing import Annotated

from msgspec import Meta

from headrace.model.gguf.file import GgufFile

# The file names one end token where a generation config lists several, so the rest go by name.
_ENDS = (
    *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>"),
    *("<|return|>", "<|call|>", "<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>"),
)


class TokenKind(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


class Vocabulary:
    def __init__(self, file: GgufFile) -> None:
        self._file = file
        self.tokens: list[str] = file.get("tokenizer.ggml.tokens", list[str], [])
        self._one_each = Meta(min_length=len(self.tokens), max_length=len(self.tokens))
        usual = [TokenKind.NORMAL] * len(self.tokens)
        kinds = file.get("tokenizer.ggml.token_type", Annotated[list[int], self._one_each], usual)
        # The converter names the embedding's spare rows so, and once marked them wrongly.
        self.marked: dict[int, int] = {
            index: TokenKind.UNUSED if self.tokens[index] == f"[PAD{index}]" else kind
            for index, kind in enumerate(kinds)
            if kind != 1
        }
        """The kind of each token that is not a normal one."""
        while self.marked.get(last := len(self.tokens) - 1) == TokenKind.UNUSED:
            del self.tokens[last], self.marked[last]

    def scores(self) -> list[float]:
        kind = Annotated[list[float], self._one_each]
        scores: list[float] = self._file.get("tokenizer.ggml.scores", kind)
        return scores

    def id_of(self, role: str) -> int | None:
        token_id: int = self._file.get(f"tokenizer.ggml.{role}_token_id", int, -1)
        return token_id if 0 <= token_id < len(self.tokens) else None

    def text_of(self, role: str) -> str | None:
        return None if (token_id := self.id_of(role)) is None else self.tokens[token_id]

    def end_tokens(self) -> frozenset[int]:
        ends = {self.tokens[index]: index for index in self.marked if self.tokens[index] in _ENDS}
        if "<|return|>" in ends:
            ends.pop("<|end|>", None)  # In gpt-oss it ends one message of a reply.
        named = (self.id_of(role) for role in ("eos", "eot", "eom"))
        return frozenset(ends.values()) | {index for index in named if index is not None}
