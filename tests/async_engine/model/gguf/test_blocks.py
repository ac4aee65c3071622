"""Each block type against the gguf package, on random bytes."""

import gguf
import numpy as np
import pytest
import torch

from headrace.model.gguf.blocks import decode, scheme_of
from tests.support.gguf_files import Type

KEPT = (
    *("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K", "Q5_K", "Q6_K"),
    *("IQ4_NL", "IQ4_XS", "MXFP4"),
)


def random_rows(kind, rows, blocks):
    shape = rows, blocks * gguf.GGML_QUANT_SIZES[kind][1]
    stored = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    with np.errstate(all="ignore"):
        return stored, torch.from_numpy(gguf.dequantize(stored, kind))


@pytest.mark.parametrize("name", KEPT)
@pytest.mark.parametrize(("rows", "blocks"), [(1, 1), (3, 1), (1, 3), (1300, 7)])
def test_a_kept_type_has_exactly_the_files_values(name, rows, blocks):
    stored, expected = random_rows(Type[name], rows, blocks)
    quantized = decode(stored, Type[name])

    torch.testing.assert_close(quantized.values(), expected, rtol=0, atol=0, equal_nan=True)
    assert quantized.scheme == scheme_of(Type[name])
    assert int(quantized.codes.max()) < 2**quantized.scheme.bits


@pytest.mark.parametrize("name", KEPT)
def test_a_kept_type_stays_about_as_small_as_in_the_file(name):
    weights, size = gguf.GGML_QUANT_SIZES[Type[name]]
    assert scheme_of(Type[name]).bytes_in_a_row(weights) <= 1.06 * size


@pytest.mark.parametrize("name", ["Q2_K", "Q3_K", "IQ3_S", "BF16", "F16", "F32"])
def test_another_type_gives_floats(name):
    stored, expected = random_rows(Type[name], 5, 2)

    assert scheme_of(Type[name]) is None
    actual = decode(stored, Type[name]).float()
    torch.testing.assert_close(actual, expected.float(), rtol=0, atol=0, equal_nan=True)
