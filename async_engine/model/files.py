"""Finding a model's folder, and reading the JSON files in it."""

import io
import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.errors import (
    GatedRepoError,
    HFValidationError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from tqdm import tqdm

from headrace.errors import LoadError
from headrace.results import Progress

# No pickles and no code, and none of the other formats that a repository may also hold.
_WANTED = ["*.json", "*.txt", "*.jinja", "tokenizer.model", "model*.safetensors"]


class NotImplementedHere(LoadError):
    """headrace's own kernels cannot run the model. transformers perhaps can."""


def find_model(
    name: str, revision: str | None, report: Callable[[Progress], None], config_only: bool = False
) -> Path:
    """A folder as it is, or a Hub model's folder once it is downloaded."""
    # Unlike Path's methods, these do not raise on a name that is too long or an unknown user.
    if os.path.isdir(folder := os.path.expanduser(name)):
        return Path(folder)
    if os.path.isfile(folder):
        raise LoadError(f"{name} is a file: give the folder with config.json and the safetensors")
    try:
        return Path(
            snapshot_download(
                name,
                revision=revision,
                allow_patterns=["config.json"] if config_only else _WANTED,
                ignore_patterns=["*/*"],
                tqdm_class=_reporting_bar(report),
            )
        )
    except GatedRepoError as error:
        advice = "accept its terms on the Hub, then run `hf auth login` or set HF_TOKEN"
        raise LoadError(f"{name} is gated: {advice}") from error
    except RevisionNotFoundError as error:
        raise LoadError(f"{name} has no revision {revision}: check its spelling") from error
    except (RepositoryNotFoundError, HFValidationError) as error:
        advice = "check its spelling, or set HF_TOKEN if it is private"
        raise LoadError(f"{name} is neither a folder nor a model on the Hub: {advice}") from error
    except LoadError:
        raise
    except Exception as error:  # Each version of the client lets its HTTP library's errors through.
        reason = str(error).strip().partition("\n")[0]
        advice = "check its spelling, the network and the disk"
        raise LoadError(f"{name} is no folder and did not download ({reason}): {advice}") from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise LoadError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise LoadError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise LoadError(f"{path} must hold a JSON object")
    return content


def refuse_settings(
    path: Path, settings: Mapping[str, Any], supported: Mapping[str, tuple[object, ...]]
) -> None:
    """A setting that is absent or null asks for nothing."""
    for name, values in supported.items():
        if (value := settings.get(name)) is not None and value not in values:
            shown = f"{value!r:.60}"
            raise NotImplementedHere(
                f"{path}: {name} is {shown}, which headrace does not implement"
            )


def _reporting_bar(report: Callable[[Progress], None]) -> type[Any]:
    """The Hub client tells its progress only to a class of progress bar."""
    furthest = 0

    class Bar(tqdm):  # type: ignore[type-arg]
        monitor_interval = 0  # The monitor is a thread that would outlive the engine.

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **{**kwargs, "file": io.StringIO(), "disable": False})

        def display(self, *_: Any, **__: Any) -> None:
            """Nothing is drawn."""

        def update(self, n: float | None = 1) -> None:
            nonlocal furthest
            super().update(n or 0)
            # One bar counts bytes received and another bytes written. Either may be ahead.
            if self.unit == "B" and self.n > furthest:
                furthest = int(self.n)
                report(Progress("download", furthest, max(furthest, int(self.total or 0))))

    return Bar
