"""One output item, kept as the pieces it was made in."""

from array import array
from sys import getsizeof
from typing import Literal

from msgspec import Raw

from headrace.api.responses.items import Item, opaque
from headrace.api.wire import Json, new_id

OutputKind = Literal["assistant", "reasoning", "call"]

_ID_PREFIXES = {"assistant": "msg", "reasoning": "rs", "call": "fc"}
_ITEM_OVERHEAD_BYTES = 512
_PACKING_OVERHEAD_BYTES = 64


class PackedBytes:
    """A list of byte strings, at four bytes each beyond their content."""

    __slots__ = ("ends", "joined")

    def __init__(self) -> None:
        self.joined = bytearray()
        self.ends = array("I")

    def append(self, piece: bytes) -> None:
        self.joined += piece
        self.ends.append(len(self.joined))

    def __getitem__(self, index: int) -> bytearray:
        return self.joined[self.ends[index - 1] if index else 0 : self.ends[index]]

    def size(self) -> int:
        return _PACKING_OVERHEAD_BYTES + getsizeof(self.joined) + getsizeof(self.ends)


class OutputItem:
    """Piece i of `text`, `logprobs` and `token_ids` is the item's delta event i.

    The last two hold JSON list elements, each after a comma, so that pieces join into a list.
    """

    __slots__ = ("call_id", "id", "kind", "logprobs", "name", "status", "text", "token_ids")

    def __init__(self, kind: OutputKind, key: str, name: str = "") -> None:
        self.kind = kind
        self.id = f"{_ID_PREFIXES[kind]}_{key}"
        self.name = name
        self.call_id = new_id("call_") if kind == "call" else ""
        self.status = "in_progress"
        self.text = PackedBytes()
        self.logprobs: PackedBytes | None = None
        self.token_ids: PackedBytes | None = None

    def as_input(self) -> Item:
        return Item(self.kind, self.text.joined.decode(), self.call_id, self.name)

    def part_json(self, *, empty: bool = False) -> Json:
        text = "" if empty else self.text.joined.decode()
        if self.kind != "assistant":
            return {"type": "reasoning_text", "text": text}
        logprobs = [] if empty or not self.logprobs else json_list(self.logprobs.joined)
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}

    def to_json(self, *, with_opaque: bool = False, empty: bool = False) -> Json:
        """`empty` gives the item as it was when it was added."""
        item: Json = {"id": self.id, "status": "in_progress" if empty else self.status}
        if self.kind == "call":
            call = {"type": "function_call", "call_id": self.call_id, "name": self.name}
            return item | call | {"arguments": "" if empty else self.text.joined.decode()}
        item["content"] = [] if empty else [self.part_json()]
        if self.kind == "assistant":
            return item | {"type": "message", "role": "assistant"}
        if with_opaque:
            item["encrypted_content"] = opaque(self.text.joined.decode())
        return item | {"type": "reasoning", "summary": []}

    def size(self) -> int:
        held = (self.text, self.logprobs, self.token_ids)
        return _ITEM_OVERHEAD_BYTES + getsizeof(self.name) + sum(p.size() for p in held if p)


def json_list(elements: bytearray) -> Raw:
    return Raw(b"[" + elements[1:] + b"]")
