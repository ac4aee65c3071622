"""Every call that needs a real GPU. The rest of the back end also runs in Triton's interpreter."""

import gc
import importlib.util
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

# bfloat16 needs Ampere.
OLDEST_CAPABILITY = (8, 0)


def obstacle(index: int) -> str | None:
    """Why that GPU cannot be used, if it cannot."""
    if not torch.version.cuda:
        return f"torch {torch.__version__} is built without CUDA"
    if index >= (count := torch.cuda.device_count()):
        return f"torch sees {count} GPUs"
    # The count comes from NVML, which also lists GPUs whose driver is too old for this torch.
    if not torch.cuda.is_available():
        return f"the driver cannot start CUDA {torch.version.cuda}"
    if not importlib.util.find_spec("triton"):
        return "triton is not installed"
    if torch.cuda.get_device_capability(index) < OLDEST_CAPABILITY:
        return f"the {torch.cuda.get_device_name(index)} is older than Ampere"
    return None


def wait_for(busy: Sequence[tuple[torch.cuda.Event, torch.cuda.Event]]) -> tuple[float, float]:
    """Wait for the work between these marks. Its times are as if it had ended now, with no gaps."""
    busy[-1][1].synchronize()
    now = time.monotonic()
    return now - sum(start.elapsed_time(end) for start, end in busy) / 1000, now


class Gpu:
    """Belongs to the thread that made it. That thread's work goes to a stream of its own."""

    def __init__(self, index: int) -> None:
        self.device = torch.device("cuda", index)
        torch.cuda.set_device(self.device)
        properties = torch.cuda.get_device_properties(self.device)
        self.name: str = properties.name
        self.processors: int = properties.multi_processor_count
        self._stream = torch.cuda.Stream()
        torch.cuda.set_stream(self._stream)
        self._graph_pool = torch.cuda.graph_pool_handle()
        self._graphs: list[torch.cuda.CUDAGraph] = []
        # If the collector found an earlier engine's graphs during a capture, that would end it.
        gc.collect()

    def upload(self, array: NDArray[Any], into: Tensor | None = None) -> Tensor:
        """Does not wait. torch reuses a pinned buffer only once the copies that use it are done."""
        pinned = torch.from_numpy(array).pin_memory()
        target = torch.empty_like(pinned, device=self.device) if into is None else into
        return target.copy_(pinned, non_blocking=True)

    def download(self, tensor: Tensor) -> Tensor:
        """Does not wait. The result, in pinned memory, is valid once a later mark is reached."""
        pinned = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
        return pinned.copy_(tensor, non_blocking=True)

    def pinned(self, *shape: int) -> Tensor:
        """int32 words on the host, for `copy`."""
        return torch.empty(shape, dtype=torch.int32, pin_memory=True)

    def copy(self, source: Tensor, target: Tensor) -> None:
        """To or from pinned memory, which the host must leave alone until a later mark."""
        target.copy_(source, non_blocking=True)

    def mark(self) -> torch.cuda.Event:
        # Blocking, so that a thread that waits for it sleeps and does not spin.
        event = torch.cuda.Event(enable_timing=True, blocking=True)
        event.record(self._stream)
        return event

    def rehearse(self, launch: Callable[[], object]) -> None:
        """Launch only for what that loads, compiles and allocates."""
        launch()

    def capture(self, launch: Callable[[], object]) -> Callable[[], object]:
        """A function that repeats the launches, on the same addresses, at the cost of one."""
        self.rehearse(launch)  # Nothing may load or compile inside the capture.
        graph = torch.cuda.CUDAGraph()
        # None may go before the others. With a graph, torch frees the stream's cuBLAS workspace,
        # whose address they all hold.
        self._graphs.append(graph)
        # Thread-local, so that the application's other threads may use CUDA meanwhile.
        with torch.cuda.graph(
            graph, pool=self._graph_pool, stream=self._stream, capture_error_mode="thread_local"
        ):
            launch()
        return graph.replay

    def free_bytes(self) -> int:
        """What torch holds in its cache does not count as free."""
        self._stream.synchronize()
        return torch.cuda.mem_get_info(self.device)[0]

    def drop_cache(self) -> None:
        torch.cuda.empty_cache()
