"""How a vocabulary writes bytes, read from the tokenizer's decoder."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from headrace.errors import LoadError

# Byte-level BPE writes a printable byte as itself, and numbers the others from U+0100.
_PRINTABLE = (*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100))
_UNPRINTABLE = sorted(set(range(0x100)).difference(_PRINTABLE))
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(_UNPRINTABLE)
}
_CHARACTER_OF = {byte: character for character, byte in _BYTE_OF.items()}
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


@dataclass(frozen=True, slots=True)
class ByteLevel:
    """One character stands for each byte: GPT-2, SmolLM2, Llama 3, Qwen."""

    drops_first_space = False

    @staticmethod
    def character_of(byte: int) -> str:
        return _CHARACTER_OF[byte]

    def to_bytes(self, token: str) -> bytes:
        try:
            return bytes(_BYTE_OF[character] for character in token)
        except KeyError:  # A token added after training is written as plain text.
            return token.encode()

    def spell(self, text: str) -> str:
        return "".join(_CHARACTER_OF[byte] for byte in text.encode())


@dataclass(frozen=True, slots=True)
class SentencePiece:
    """Plain text with a stand-in for the space, and `<0xNN>` for a raw byte: Llama 2, Mistral."""

    space: str
    byte_fallback: bool
    drops_first_space: bool

    def to_bytes(self, token: str) -> bytes:
        if self.byte_fallback and (match := _BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(match[1])
        return token.replace(self.space, " ").encode()

    def spell(self, text: str) -> str:
        return text.replace(" ", self.space)


def spelling_of(decoder: Mapping[str, Any]) -> ByteLevel | SentencePiece:
    """`decoder` is the entry of that name in tokenizer.json."""
    steps = decoder.get("decoders", [decoder])
    match steps:
        case [{"type": "ByteLevel"}]:
            return ByteLevel()
        case [{"type": "Metaspace", "replacement": space, "prepend_scheme": scheme}]:
            return SentencePiece(space, byte_fallback=False, drops_first_space=scheme != "never")
        case [
            {"type": "Replace", "pattern": {"String": space}, "content": " "},
            {"type": "ByteFallback"},
            {"type": "Fuse"},
            *rest,
        ] if rest in ([], [{"type": "Strip", "content": " ", "start": 1, "stop": 0}]):
            return SentencePiece(space, byte_fallback=True, drops_first_space=bool(rest))
    names = " + ".join(step["type"] for step in steps)
    raise LoadError(
        f"the tokenizer's decoder ({names}) is not supported: "
        "use a model with a byte-level BPE or SentencePiece tokenizer"
    )
