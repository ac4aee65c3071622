"""The kernels on packed weights, against the torch reference on `Quantized.values()`."""

import pytest
import torch

from headrace.backends.cuda import products
from headrace.backends.cuda.packing import CudaPlacer
from headrace.model.description import SILU, Activation, Experts
from headrace.model.pieces import Piece, Slab
from headrace.model.quantized import Factors, Level, Quantized, Scheme
from tests.support.gpu import DTYPES, open_gpu
from tests.support.op_bench import OpBench, a_matrix
from tests.support.quantized import SCHEMES as COMMON_SCHEMES

pytestmark = [pytest.mark.kernels, pytest.mark.quantized]

_HALVES = Level(torch.float16, 32)
SCHEMES = COMMON_SCHEMES | {
    "q5_1": Scheme(5, _HALVES, _HALVES),
    "iq4_nl": Scheme(4, _HALVES, table=COMMON_SCHEMES["iq4_xs"].table),
    "table_and_offset": Scheme(4, _HALVES, _HALVES, table=COMMON_SCHEMES["mxfp4"].table),
    "gptq_rows": Scheme(4, Level(torch.float16, 0), Level(torch.float16, 0, 128)),
    "gptq_8": Scheme(8, Level(torch.float16, 96), Level(torch.float16, 96, 96)),
}
MIXED = SCHEMES["q4_k"], None, SCHEMES["q6_k"]
in_each_scheme = pytest.mark.parametrize("scheme", SCHEMES.values(), ids=SCHEMES)
in_each_dtype = pytest.mark.parametrize("dtype", DTYPES)
# One row, a short tile, two tall tiles, and cuBLAS.
in_each_product = pytest.mark.parametrize("rows", [1, 3, 70, 129])


def check_linear(bench, matrix, rows):
    x = bench.random(rows, matrix.inputs)
    bench.check(bench.ops.linear(bench.send(x), matrix), bench.reference.linear(x, matrix))


@in_each_scheme
def test_every_scheme_in_rows_that_end_inside_a_block_and_a_unit(scheme):
    matrix = a_matrix(7, 300)
    bench = OpBench("float32", [matrix], [(0, 1)], schemes=[scheme])

    check_linear(bench, matrix, 1)
    check_linear(bench, matrix, 2)


@pytest.mark.families
@in_each_scheme
@in_each_dtype
@in_each_product
@pytest.mark.parametrize("inputs", [7, 1280])
def test_every_scheme_in_every_product(scheme, dtype, rows, inputs):
    matrix = a_matrix(20, inputs)
    check_linear(OpBench(dtype, [matrix], [(0, 1)], schemes=[scheme]), matrix, rows)


@in_each_scheme
def test_packed_weights_take_the_bytes_of_their_scheme(scheme):
    def size(held):
        if isinstance(held, tuple):
            return sum(map(size, held))
        return held.untyped_storage().nbytes() if isinstance(held, torch.Tensor) else 0

    piece = Piece(a_matrix(5, 2880, experts=3), 0, 5, scheme)

    placed = CudaPlacer(torch.float16, open_gpu().device).piece(piece, (), None)

    assert size(placed) == piece.size_in_bytes(2) + 4 * len(scheme.table)


def test_every_float8_has_its_exact_value():
    scheme, table = SCHEMES["fp8_rows"], a_matrix(1, 254)
    codes = torch.tensor([[[code for code in range(256) if code & 127 != 127]]], dtype=torch.uint8)
    rows = Quantized(scheme, codes, (Factors(torch.ones(1, 1, 1, dtype=torch.bfloat16)),))
    bench = OpBench("float32", [], [(0, 1)])
    placer, piece = CudaPlacer(bench.dtype, bench.gpu.device), Piece(table, 0, 1, scheme)
    bench.resident.weights.matrices[table] = (placer.piece(piece, [Slab(0, 0, rows)], None),)
    bench.resident.last_tokens.zero_()

    assert torch.equal(bench.ops.embed(table, 1.0).cpu(), rows.values()[0])


@in_each_dtype
@in_each_product
def test_pieces_with_orders_and_biases_fill_their_own_columns(dtype, rows):
    matrix = a_matrix(33, 136, bias=True)
    check_linear(OpBench(dtype, [matrix], [(0, 1)], schemes=MIXED, reordered=True), matrix, rows)


@pytest.mark.parametrize(("rows", "outputs"), [(1, 11), (2, 70)])
@pytest.mark.parametrize("processors", [0, 2], ids=["whole", "split"])
def test_several_strips_and_passes(rows, outputs, processors):
    matrix = a_matrix(outputs, 1100, bias=True)
    bench = OpBench("float32", [matrix], [(0, 1)], processors, schemes=[SCHEMES["q5_k"]])

    check_linear(bench, matrix, rows)


def test_matrix_larger_than_the_scratch_goes_through_it_in_strips(monkeypatch):
    monkeypatch.setattr(products, "SCRATCH_BYTES", 40 * 300 * 4)
    matrix = a_matrix(70, 300, bias=True)
    bench = OpBench("float32", [matrix], [(0, 1)], schemes=[SCHEMES["awq"]])
    mm, strips = torch.addmm, []
    monkeypatch.setattr(
        torch, "addmm", lambda *args, out: strips.append(args[2]) or mm(*args, out=out)
    )

    check_linear(bench, matrix, 129)

    assert [strip.shape[1] for strip in strips] == [32, 32, 6]
    (storage,) = {strip.untyped_storage() for strip in strips}
    assert storage.nbytes() <= products.SCRATCH_BYTES


@pytest.mark.parametrize("schemes", [MIXED[:1], MIXED[::2]], ids=["whole", "cut"])
def test_gated_matrix(schemes):
    matrix = a_matrix(40, 64, bias=True, gated=True)
    bench = OpBench("float32", [matrix], [(0, 1)], schemes=schemes)
    x = bench.random(2, 64)

    gated = bench.ops.gated_linear(bench.send(x), matrix, SILU)

    bench.check(gated, bench.reference.gated_linear(x, matrix, SILU))


@pytest.mark.parametrize("rows", [1, 3])
def test_product_reads_nothing_past_the_end_of_a_row(rows):
    matrix = a_matrix(5, 40)
    bench = OpBench("float32", [matrix], [(0, 1)], schemes=[SCHEMES["q4_1"]])
    x = bench.random(rows + 1, 40)
    x[1] = torch.nan

    product = bench.ops.linear(bench.send(x)[:rows], matrix)

    bench.check(product, bench.reference.linear(x[:rows], matrix))


@in_each_dtype
@pytest.mark.parametrize("reordered", [False, True])
def test_embedding(dtype, reordered):
    table = a_matrix(40, 1100)
    bench = OpBench(dtype, [table], [(0, 3)], schemes=[SCHEMES["q6_k"]], reordered=reordered)

    bench.check(bench.ops.embed(table, 30.0), bench.reference.embed(table, 30.0))


def open_experts(dtype, stretches, count=3, hidden=72, width=40, **forms):
    gate_up = a_matrix(width, hidden, bias=True, gated=True, experts=count)
    down = a_matrix(hidden, width, bias=True, experts=count)
    experts = Experts(a_matrix(count, hidden), gate_up, down, 2, Activation(1.702, 0.0, 2.0, 1.0))
    bench = OpBench(dtype, [experts], stretches, **forms)
    return bench, (bench.random(bench.rows, hidden), bench.random(bench.rows, count)), experts


def check_experts(bench, inputs, experts):
    mixed = bench.ops.experts(*map(bench.send, inputs), experts)
    bench.check(mixed, bench.reference.experts(*inputs, experts))


@pytest.mark.parametrize(("dtype", "rows"), [*((dtype, 2) for dtype in DTYPES), ("float32", 25)])
def test_experts_in_short_and_tall_tiles(dtype, rows):
    check_experts(*open_experts(dtype, [(0, rows)], schemes=[SCHEMES["mxfp4"]]))


@pytest.mark.families
@in_each_scheme
def test_experts_in_every_scheme(scheme):
    bench = open_experts("float32", [(0, 4)], hidden=300, schemes=[scheme], reordered=True)
    check_experts(*bench)


def test_experts_in_pieces_each_with_its_own_order_in_a_padded_graph():
    stretches = [(0, 1), (3, 1), (9, 1)]
    bench, inputs, experts = open_experts(
        "float32", stretches, hidden=36, width=12, schemes=MIXED, reordered=True
    )
    padded = [bench.send(torch.cat((rows, rows[:1] * torch.nan))) for rows in inputs]
    mixed = torch.empty_like(padded[0])

    bench.in_a_graph(lambda ops: mixed.copy_(ops.experts(*padded, experts)))

    bench.check(mixed[:3], bench.reference.experts(*inputs, experts))
    assert not mixed[3].any()
