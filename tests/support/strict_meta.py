"""Makes torch's meta device as particular as a GPU about where tensors are, and about waits."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.support.compile_kernels import MetaGpu


class UploadingMetaGpu(MetaGpu):
    """Its uploads pass for the real ones, which are the only copies that do not wait."""

    def upload(self, array, into=None):
        empty = torch.empty(array.shape, dtype=torch.from_numpy(array).dtype, device=self.device)
        return empty if into is None else into


class StrictMeta(TorchDispatchMode):
    """Until `may_wait` is cleared, tensors can be copied over, and every value reads as 0."""

    may_wait = True

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        # In inference mode, `item`, `to` and the like arrive whole.
        with self:
            if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        on_device = any(tensor.is_meta for tensor in tensors)
        if op is torch.ops.aten._local_scalar_dense.default and on_device:
            assert self.may_wait, "a value is read from the device"
            return torch.zeros((), dtype=args[0].dtype).item()
        if op is torch.ops.aten._to_copy.default:
            moves = kwargs.get("device", args[0].device) != args[0].device
            assert self.may_wait or not moves, "a copy waits for the device"
        elif on_device:
            # A kernel takes a tensor of no dimensions by value.
            strays = [tensor.shape for tensor in tensors if tensor.ndim and not tensor.is_meta]
            assert not strays, f"{op} is given a tensor on the host"
        return op(*args, **kwargs)
