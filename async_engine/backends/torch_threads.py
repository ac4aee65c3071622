"""Sets how many threads torch computes with on one thread, and leaves the host's count alone."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

# Or one engine could take the count of another for the host's.
_SETTING_THREADS = threading.Lock()


def set_own_torch_threads(count: int) -> None:
    """torch keeps a count for each thread, but setting it also sets what new threads start with.

    So a thread that ends at once puts the host's count back.
    """
    with _SETTING_THREADS:
        restorer = threading.Thread(target=torch.set_num_threads, args=(torch.get_num_threads(),))
        torch.set_num_threads(count)
        restorer.start()
        restorer.join()


@contextmanager
def own_torch_threads(count: int) -> Iterator[None]:
    with _SETTING_THREADS:
        before = torch.get_num_threads()
    set_own_torch_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
