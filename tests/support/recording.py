"""A CUDA graph without a GPU: launches are noted with their addresses and scalars, and repeated.

As on a card, capturing computes nothing, a replay runs none of the captured Python, and a graph
keeps alive only the memory that it allocated itself.
"""

import weakref
from functools import partial
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from triton.runtime.jit import KernelInterface

aten = torch.ops.aten
_ALLOCATIONS = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty}
_DEPEND_ON_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_HOST_READS = {Tensor.cpu, Tensor.numpy, Tensor.tolist, Tensor.__array__}


class CaptureError(RuntimeError):
    """On a card, this would be an error or a wrong result."""


class Address:
    """Where a tensor lay. It does not keep that memory alive."""

    def __init__(self, tensor):
        self._storage = weakref.ref(tensor.untyped_storage())
        self._dtype = tensor.dtype
        self._place = tensor.storage_offset(), tensor.shape, tensor.stride()

    def tensor(self):
        if (storage := self._storage()) is None:
            shape = list(self._place[1])
            raise CaptureError(f"the graph uses a {self._dtype} {shape} that has been freed")
        return torch.empty(0, dtype=self._dtype).set_(storage, *self._place)


class Graph:
    def __init__(self, launch):
        self.kernels = []
        """The name of each Triton kernel that a replay launches."""
        self._launches, self._allocated = [], []
        with _kernels_go_to(self._note_kernel), _HostReadsRaise(), _OpsGoTo(self._note_op):
            launch()
        self._spoil()

    def __call__(self):
        self._spoil()
        for launch, addressed in self._launches:
            args, kwargs = tree_map_only(Address, Address.tensor, addressed)
            launch(*args, **kwargs)

    def _note(self, launch, args, kwargs):
        self._launches.append((launch, tree_map_only(Tensor, Address, (args, kwargs))))

    def _note_kernel(self, kernel, grid, *args, **kwargs):
        if not all(grid):
            raise CaptureError(f"{kernel.fn.__name__} has the empty grid {grid}")
        self.kernels.append(kernel.fn.__name__)
        self._note(partial(kernel.run, grid=grid, warmup=False), args, kwargs)

    def _note_op(self, op, args, kwargs):
        if op.overloadpacket is aten.lift_fresh:
            raise CaptureError("a tensor was made from host data inside a capture")
        if _DEPEND_ON_VALUES.intersection(op.tags):
            raise CaptureError(f"{op} reads the device's values on the host inside a capture")
        if op.is_view:
            return op(*args, **kwargs)
        if op._schema.is_mutable:
            self._note(op, args, kwargs)
            return kwargs.get("out", args[0])
        # The inputs hold nothing yet, so zeros stand in for them to give the result its shape.
        blank_args, blank_kwargs = tree_map_only(Tensor, torch.zeros_like, (args, kwargs))
        result = op(*blank_args, **blank_kwargs)
        self._allocated += tree_leaves(result)
        if op.overloadpacket not in _ALLOCATIONS:
            self._note(partial(_compute_into, op), (result, *args), kwargs)
        return result

    def _spoil(self):
        """Graphs share their memory, so none finds anything of its own from an earlier replay."""
        for tensor in self._allocated:
            tensor.fill_(torch.nan if tensor.is_floating_point() else _largest(tensor.dtype))


def without_kernels():
    """Inside this, launching a Triton kernel does nothing."""
    return _kernels_go_to(lambda *args, **kwargs: None)


def _kernels_go_to(note):
    return mock.patch.object(
        KernelInterface, "__getitem__", lambda kernel, grid: partial(note, kernel, grid)
    )


def _compute_into(op, results, *args, **kwargs):
    for result, value in zip(tree_leaves(results), tree_leaves(op(*args, **kwargs)), strict=True):
        result.copy_(value)


def _largest(dtype):
    return True if dtype == torch.bool else torch.iinfo(dtype).max


class _OpsGoTo(TorchDispatchMode):
    def __init__(self, note):
        super().__init__()
        self._note = note

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return self._note(op, args, kwargs or {})


class _HostReadsRaise(TorchFunctionMode):
    """On the CPU these never reach an op."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in _HOST_READS:
            raise CaptureError(f"{function.__name__} reads the device on the host inside a capture")
        return function(*args, **kwargs or {})
