import pytest
import torch
from torch.utils._pytree import tree_leaves

from headrace.backends.cuda.packing import CudaPlacer
from headrace.model.pieces import Piece
from tests.support.op_bench import a_matrix
from tests.support.quantized import SCHEMES


@pytest.mark.parametrize("scheme", SCHEMES)
def test_packed_weights_hold_no_none_which_triton_3_6_cannot_compile(scheme):
    piece = Piece(a_matrix(2, 256), 0, 2, SCHEMES[scheme])

    packed = CudaPlacer(torch.float16, torch.device("cpu")).piece(piece, (), None).weight

    assert not [leaf for leaf in tree_leaves(packed) if leaf is None]
