"""Measures one row: `python -m headrace.load_tests.gpu.row_process ROW FOLDER SECONDS`."""

import faulthandler
import os
import sys
import time
import traceback
from pathlib import Path
from typing import NoReturn

import psutil

from headrace.backends.cuda import gpu
from headrace.load_tests.gpu.findings import NO_GPU, write_findings
from headrace.load_tests.gpu.sizes import Sizes
from headrace.load_tests.gpu.table import MEASURES, Site

# So long before it is killed, a row that hangs shows where.
_WARNING_SECONDS = 3


def main(sizes: Sizes) -> NoReturn:
    row, folder, seconds = sys.argv[1], Path(sys.argv[2]), float(sys.argv[3])
    age = time.time() - psutil.Process().create_time()
    faulthandler.dump_traceback_later(max(0.1, seconds - age - _WARNING_SECONDS))
    try:
        status = _measure(row, sizes, folder)
    except Exception:
        traceback.print_exc()
        status = 1
    sys.stdout.flush()
    # An orderly exit would wait for threads that a failure may have left stuck.
    os._exit(status)


def _measure(row: str, sizes: Sizes, folder: Path) -> int:
    if reason := gpu.obstacle(0):
        print(f"This benchmark needs a GPU, and {reason}.")
        return NO_GPU
    findings = []
    for finding in MEASURES[row](Site(gpu.Gpu(0), sizes, folder)):
        findings.append(finding)
        write_findings(folder, findings)
    return 0


if __name__ == "__main__":
    main(Sizes())
