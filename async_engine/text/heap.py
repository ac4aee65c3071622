"""Gives freed memory back to the system."""

import ctypes

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)


def trim_heap() -> None:
    """glibc keeps a heap for each thread, and what one has freed is of no use to the others.

    So large work that moves from thread to thread adds up. This blocks, without the GIL.
    """
    if _malloc_trim:
        _malloc_trim(0)
