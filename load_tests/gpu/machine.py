"""The hardware and the versions that a report was made with."""

import os
import platform
import subprocess
from importlib import metadata
from pathlib import Path

import torch

_PACKAGES = "torch", "triton", "transformers"
_COMMANDS = {
    "nvidia-smi.txt": ["nvidia-smi", "--query"],
    "processor.txt": ["lscpu"],
    "commit.txt": ["git", "describe", "--always", "--dirty"],
}
_COMMAND_SECONDS = 10


def describe_host() -> str:
    return f"{len(os.sched_getaffinity(0))} cores, {platform.platform()}"


def describe_versions() -> str:
    packages = ", ".join(f"{name} {metadata.version(name)}" for name in _PACKAGES)
    return f"Python {platform.python_version()}, {packages}, CUDA {torch.version.cuda or 'none'}"


def save_details(folder: Path) -> None:
    packages = {f"{each.name}=={each.version}\n" for each in metadata.distributions()}
    (folder / "packages.txt").write_text("".join(sorted(packages, key=str.lower)))
    for name, command in _COMMANDS.items():
        with (folder / name).open("w") as file:
            try:
                subprocess.run(command, stdout=file, stderr=file, timeout=_COMMAND_SECONDS)
            except (OSError, subprocess.TimeoutExpired) as error:
                print(error, file=file)
