"""Work as a count, which unlike time is the same on every machine."""

import gc
import sys


def work_of(function, *arguments):
    """Lines of Python run and calls made. A loop inside a C function counts as one."""
    work, tracer, profiler = 0, sys.gettrace(), sys.getprofile()

    def count(*_):
        nonlocal work
        work += 1
        return count

    was_collecting = gc.isenabled()
    gc.disable()  # A collection would run the finalizers of whatever other tests left.
    sys.settrace(count)
    sys.setprofile(count)
    try:
        function(*arguments)
    finally:
        sys.setprofile(profiler)
        sys.settrace(tracer)
        if was_collecting:
            gc.enable()
    return work
