"""How large each measurement is. A rehearsal has toy sizes of its own."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from headrace.load_tests.gpu.layers import LayerSizes
from headrace.load_tests.gpu.products import ProductSizes
from headrace.load_tests.gpu.served import LAUNCHER
from headrace.load_tests.gpu.serving import SHAPES, ServingLoad
from headrace.load_tests.gpu.tiles import SweepSizes


@dataclass(frozen=True, slots=True, kw_only=True)
class Sizes:
    logits: tuple[int, int] = (128, 131_072)
    ballast_bytes: int = 8 << 30
    repeats: int = 30
    solo: ServingLoad = field(default=ServingLoad(SHAPES / "8b", 1, 64, 256))
    crowd: ServingLoad = field(default=ServingLoad(SHAPES / "0.5b", 256, 64, 256))
    sockets: ServingLoad = field(default=ServingLoad(SHAPES / "0.5b", 256, 64, 1000))
    company: ServingLoad = field(default=ServingLoad(SHAPES / "0.5b", 64, 64, 30_000))
    """The streams beside which long prompts arrive. They are cut off after the last."""
    long_prompt: int = 2000
    long_context: int = 32_000
    batch: int = 64
    """Streams in the steps that are timed by themselves, each with `short_context` tokens."""
    short_context: int = 192
    moe: Path = SHAPES / "moe"
    hybrid: Path = SHAPES / "hybrid"
    peer_options: dict[str, Any] = field(default_factory=dict)
    launcher: tuple[str, ...] = LAUNCHER
    layers: LayerSizes = field(default_factory=LayerSizes)
    products: ProductSizes = field(default_factory=ProductSizes)
    sweep: SweepSizes = field(default_factory=SweepSizes)
