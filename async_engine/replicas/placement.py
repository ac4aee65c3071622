"""What each replica gets of the machines."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from headrace.errors import LoadError
from headrace.options import EngineKeywords


@dataclass(frozen=True, slots=True)
class Resources:
    cores: int
    gpus: int


def resources_for(
    replicas: int, options: EngineKeywords, node_cores: Sequence[int], gpus: int, can_grow: bool
) -> Resources:
    """A cluster that `can_grow` may yet be given the GPUs that it lacks."""
    device = options.get("device", "auto")
    if device == "cuda" or (device == "auto" and gpus and not options.get("quantization")):
        if gpus < replicas and not can_grow:
            raise LoadError(
                f"each replica needs a GPU, and there are {gpus} for {replicas}: "
                "lower --replicas, or use --device cpu"
            )
        return Resources(options.get("threads") or 1, 1)
    # The most cores with which all replicas fit, given that none can span two nodes.
    sizes = range(1, max(node_cores, default=0) + 1)
    fitting = [size for size in sizes if sum(cores // size for cores in node_cores) >= replicas]
    return Resources(options.get("threads") or max(fitting, default=1), 0)


def options_for(number: int, resources: Resources, options: EngineKeywords) -> EngineKeywords:
    own = options.copy()
    own["threads"] = resources.cores
    if trace := options.get("trace"):
        path = Path(trace).absolute()
        own["trace"] = str(path.with_stem(f"{path.stem}-{number}"))
    return own
