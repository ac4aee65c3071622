import contextlib

import pytest

from headrace.backends.cpu.sampler import NativeSampler
from headrace.sampler.reference import ReferenceSampler
from tests.support.gpu import ON_CARD
from tests.support.samplers import RUNNABLE_SETS, GpuSampler

TRITON = pytest.param("triton", marks=pytest.mark.kernels)


@contextlib.contextmanager
def sampler_factory(kind):
    with contextlib.ExitStack() as opened:

        def make(slots, vocab_size):
            if kind == "reference":
                return ReferenceSampler(slots, vocab_size)
            if kind == "triton":
                return GpuSampler(slots, vocab_size)
            return opened.enter_context(
                contextlib.closing(NativeSampler(slots, vocab_size, 2, kind))
            )

        yield make


@pytest.fixture(params=("reference", *RUNNABLE_SETS, TRITON))
def make_sampler(request):
    """Every sampler. One has `set_up(setup)` and `sample(logits, rows, masks) -> records`."""
    with sampler_factory(request.param) as make:
        yield make


@pytest.fixture(params=(*RUNNABLE_SETS, TRITON))
def make_kernel_sampler(request):
    """Every sampler but the reference, which would agree with itself."""
    with sampler_factory(request.param) as make:
        yield make


@pytest.fixture(params=(*RUNNABLE_SETS, TRITON) if ON_CARD else RUNNABLE_SETS)
def make_fast_sampler(request):
    """The samplers that can afford tens of thousands of draws."""
    with sampler_factory(request.param) as make:
        yield make
