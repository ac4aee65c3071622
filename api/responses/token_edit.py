"""A turn's token ids, written as an edit of its parent's."""

from array import array
from collections.abc import Sequence
from itertools import compress, count
from operator import ne
from typing import NamedTuple, Self

_PROBE_TOKENS = 32


class TokenEdit(NamedTuple):
    """The parent's first `kept` ids and then `new`, with the parent's `moved` put in at `split`.

    New instructions or a dropped turn change a prompt near its start. Without `moved`, each turn
    of such a conversation would hold all of it again.
    """

    kept: int
    new: "array[int]"
    split: int
    moved: slice

    @classmethod
    def between(cls, old: "array[int]", ids: "array[int]") -> Self:
        kept = _common_length(old, ids)
        middle = (kept + len(old)) // 2
        probe = old[middle : middle + _PROBE_TOKENS].tobytes()
        found = ids.tobytes().find(probe, kept * ids.itemsize) if probe else -1
        at, misalignment = divmod(found, ids.itemsize)
        if found < 0 or misalignment:
            return cls(kept, ids[kept:], 0, slice(0))
        before = _common_length(old[:middle][::-1], ids[kept:at][::-1])
        after = _common_length(old[middle:], ids[at:])
        new = ids[kept : at - before] + ids[at + after :]
        return cls(kept, new, at - before - kept, slice(middle - before, middle + after))

    def apply(self, ids: "array[int]") -> None:
        ids[self.kept :] = self.new[: self.split] + ids[self.moved] + self.new[self.split :]


def _common_length(a: Sequence[int], b: Sequence[int]) -> int:
    return next(compress(count(), map(ne, a, b)), min(len(a), len(b)))
