"""The rows, the most telling first, with the seconds that each may take and its command."""

import sys
from collections.abc import Sequence
from pathlib import Path

# Only a row that hangs or compiles much takes its whole time, so these add up to more than a run.
SECONDS = {
    "machine": 60,
    "tests": 110,
    "crowd": 80,
    "steps": 50,
    "first-token": 50,
    "sockets": 50,
    "long-context": 40,
    "moe": 60,
    "hybrid": 60,
    "4-bit": 60,
    "solo": 60,
    "sampler": 40,
    "tests-alone": 60,
    "products": 50,
    "layers": 30,
    "peer": 90,
    "tiles": 180,
}
TEST_ROWS = {"tests", "tests-alone"}

# Modules of the checkout's tests, which an installed package lacks.
_PYTEST_PLUGIN = "tests.support.card_run"
_REHEARSAL = "tests.support.gpu_rehearsal"


def chosen_rows(named: Sequence[str], with_tests: bool) -> list[str]:
    """Every run begins by noting the machine, which also shows whether it has a GPU."""
    usual = [row for row in SECONDS if row != "tiles" and (with_tests or row not in TEST_ROWS)]
    return list(dict.fromkeys(["machine", *(named or usual)]))


def command_of(
    row: str, folder: Path, seconds: float, *, pytest_arguments: Sequence[str], rehearse: bool
) -> list[str]:
    if row in TEST_ROWS:
        alone = ["--alone"] if row == "tests-alone" else []
        arguments = ["pytest", "-p", _PYTEST_PLUGIN, f"--row-folder={folder}", *alone]
        arguments += pytest_arguments
    else:
        module = _REHEARSAL if rehearse else f"{__package__}.row_process"
        arguments = [module, row, str(folder), str(seconds)]
    # A row that is killed cannot remove its temporary files, so they go beside the rows' folders.
    settings = [f"TMPDIR={folder.parent}", "HF_HUB_OFFLINE=1"]
    settings += ["CUDA_VISIBLE_DEVICES="] if rehearse else []
    return ["env", *settings, sys.executable, "-u", "-X", "faulthandler", "-m", *arguments]
