"""The way in to matplotlib, which is optional."""

from pathlib import Path
from typing import TYPE_CHECKING

from headrace.load_tests.exchange import BenchError

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def new_figure(path: Path, width: float, height: float) -> "Figure":
    """Call it before measuring, so that a picture that cannot be saved costs no run."""
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise BenchError(f"{path} must end in .png, .svg or .pdf")
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise BenchError("pictures need matplotlib: pip install 'headrace[bench]'") from None
    return Figure(figsize=(width, height), layout="constrained")
