"""Small integers that lie end to end in int32 words, each from its lowest bit."""

import math

import torch
from torch import Tensor


def words_for(count: int, bits: int) -> int:
    return -(-count * bits // 32)


def unpack_rows(words: Tensor, bits: int, count: int) -> Tensor:
    """From [row, word] to [row, count] in uint8. The words may also be single bytes."""
    # Whole codes fill a run of so many bytes.
    run = bits // math.gcd(bits, 8)
    data = _bytes(words).flatten(1)
    if short := -data.shape[1] % run:
        data = torch.nn.functional.pad(data, (0, short))
    runs = data.unflatten(1, (-1, run))

    def code(first_bit: int) -> Tensor:
        byte, shift = divmod(first_bit, 8)
        low: Tensor = runs[..., byte] >> shift
        if shift + bits > 8:
            low |= runs[..., byte + 1] << (8 - shift)
        return low.bitwise_and_((1 << bits) - 1)

    return torch.stack(list(map(code, range(0, 8 * run, bits))), -1).flatten(1)[:, :count]


def unpack_columns(words: Tensor, bits: int, first_bits: Tensor) -> Tensor:
    """From [word, column] to [code, column] in uint8, for the codes that start at `first_bits`."""
    first = int(first_bits.min()) // 32
    # Transposing a compact copy is three times as fast as transposing a slice of the whole.
    data = _bytes(words[first : int(first_bits.max()) // 32 + 2].clone()).mT.flatten(0, 1)
    at, shifts = first_bits // 8 - 4 * first, (first_bits % 8).to(torch.uint8)[:, None]
    codes = data.index_select(0, at).bitwise_right_shift_(shifts)
    if 8 % bits:  # A code may end in the next byte.
        codes |= data.index_select(0, (at + 1).clamp(max=len(data) - 1)) << 8 - shifts
    return codes.bitwise_and_((1 << bits) - 1)


def _bytes(words: Tensor) -> Tensor:
    """[..., byte of the word]."""
    return words.contiguous().unsqueeze(-1).view(torch.uint8)
