"""The parser reads back what the gguf package writes, and refuses all else in one line."""

import os
import struct
import tracemalloc

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace.errors import LoadError
from headrace.model.gguf.file import read_rows
from headrace.model.gguf.header import read_header
from tests.support.gguf_files import Type, write_gguf

Kind = gguf.GGUFValueType
VALUES = {
    **{Kind[f"UINT{bits}"]: st.integers(0, 2**bits - 1) for bits in (8, 16, 32, 64)},
    **{Kind[f"INT{n}"]: st.integers(-(2 ** (n - 1)), 2 ** (n - 1) - 1) for n in (8, 16, 32, 64)},
    Kind.FLOAT32: st.integers(-999, 999).map(lambda eighths: eighths / 8),
    Kind.FLOAT64: st.floats(allow_nan=False),
    Kind.BOOL: st.booleans(),
    Kind.STRING: st.text(),
}
NAMES = st.text("abcé_.0", min_size=1)
SETTINGS = st.sampled_from(list(VALUES)).flatmap(
    lambda kind: st.tuples(st.just(kind), VALUES[kind] | st.lists(VALUES[kind], min_size=1))
)
TENSORS = st.tuples(
    st.sampled_from([Type.F16, Type.Q4_K, Type.Q8_0, Type.MXFP4]),
    st.lists(st.integers(1, 3), min_size=1, max_size=4),
)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("header") / "model.gguf"


@pytest.fixture(scope="module")
def whole(path):
    metadata = {"general.architecture": "x", "words": ["a", "bc"], "sizes": [1, 2], "rate": 0.1}
    tensors = {"first": np.ones((2, 32), np.float32), "second": np.ones(8, np.float32)}
    return write_gguf(path, metadata, tensors, lambda _: Type.Q8_0).read_bytes()


@settings(max_examples=60)
@given(
    st.dictionaries(NAMES, SETTINGS, max_size=5),
    st.dictionaries(NAMES, TENSORS, max_size=4),
    st.sampled_from([8, 32, 256]),
)
def test_what_is_written_is_read_back(path, metadata, tensors, alignment):
    writer, written = gguf.GGUFWriter(path, "x"), {}
    writer.add_custom_alignment(alignment)
    for key, (kind, value) in metadata.items():
        kinds = (Kind.ARRAY, kind) if isinstance(value, list) else (kind,)
        writer.add_key_value(key, value, *kinds)
    for seed, (name, (kind, (*rows, blocks))) in enumerate(tensors.items()):
        weights, size = gguf.GGML_QUANT_SIZES[kind]
        data = np.random.default_rng(seed).integers(256, size=(*rows, blocks * size), dtype="u1")
        writer.add_tensor(name, data, raw_dtype=kind)
        written[name] = kind, (*rows, blocks * weights), data.tobytes()
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    found, places = read_header(path)

    general = {"general.architecture": "x", "general.alignment": alignment}
    assert found == general | {key: value for key, (_, value) in metadata.items()}
    assert written == {
        name: (each.type, each.shape, read_rows(each, 0, int(np.prod(each.shape[:-1]))).tobytes())
        for name, each in places.items()
    }


@settings(max_examples=400)
@given(st.lists(st.tuples(st.integers(0, 270), st.binary(min_size=1, max_size=8)), max_size=3))
def test_a_damaged_header_is_refused_in_one_line_or_stays_within_the_file(path, whole, damage):
    data = bytearray(whole)
    for place, replacement in damage:
        data[place : place + len(replacement)] = replacement
    path.write_bytes(data)
    try:
        tensors, refusal = read_header(path)[1], None
    except LoadError as error:
        tensors, refusal = {}, str(error)

    assert refusal is None or (refusal.startswith(str(path)) and refusal.isprintable())
    assert all(each.start + each.size_in_bytes <= len(data) for each in tensors.values())


def test_a_file_that_is_cut_off_anywhere_says_so(path, whole):
    path.write_bytes(whole)
    for size in range(len(whole) - 1, 3, -1):
        os.truncate(path, size)
        with pytest.raises(LoadError, match=r"is cut off.*download it again"):
            read_header(path)


def test_a_float_is_the_decimal_that_was_written(path, whole):
    path.write_bytes(whole)
    assert read_header(path)[0]["rate"] == 0.1


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not a GGUF file"),
        (b"version https://git-lfs", "begins with b'vers'.*git lfs pull"),
        (b"GGUF\1\0\0\0", "version 1"),
        (b"GGUF\0\0\0\3", "big-endian"),
    ],
)
def test_another_kind_of_file_is_named(path, content, message):
    path.write_bytes(content)
    with pytest.raises(LoadError, match=message):
        read_header(path)


@pytest.mark.parametrize(
    ("after", "skipped", "value", "message"),
    [
        (b"GGUF", 4, 2**24, "claims 16,777,216 tensors"),
        (b"GGUF", 12, 2**24, "claims 16,777,216 settings"),
        (b"GGUF", 20, 2**26, "claims 67,108,864 bytes in a name"),
        (b"general.architecture", 4, 2**29, "claims a header of 536,"),
        (b"words", 8, 2**24, "claims 16,777,216 items in words"),
        (b"sizes", 8, 2**63, "items in sizes"),
        (b"first", 4, 2**60, "cut off.*first ends at"),
        (b"first", 4, 33, r"shape \(2, 33\), which Q8_0 cannot hold"),
        (b"first", 20, 99, "first has type 99"),
        (b"second", 16, 0, "overlaps"),
    ],
)
def test_a_wrong_size_in_a_large_file_takes_no_memory(path, whole, after, skipped, value, message):
    data = bytearray(whole)
    struct.pack_into("<Q", data, data.index(after) + len(after) + skipped, value)
    path.write_bytes(data)
    os.truncate(path, 2**30)
    tracemalloc.start()
    try:
        with pytest.raises(LoadError, match=message):
            read_header(path)
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()
