"""Downloads from the Hugging Face Hub, with progress and with errors that say what to do."""

import glob
import io
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, snapshot_download
from huggingface_hub.errors import (
    GatedRepoError,
    HFValidationError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from tqdm import tqdm

from headrace.errors import LoadError
from headrace.results import Progress


def list_files(name: str, revision: str | None) -> list[str]:
    """Those of the repository or, without the Hub, those that the cache has of it."""
    try:
        return [
            file.rfilename for file in HfApi().model_info(name, revision=revision).siblings or ()
        ]
    except Exception:  # A download meets the same obstacle, and knows what to make of each.
        folder = HubDownload(name, revision, lambda _: None, ()).folder
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]


class HubDownload:
    """The files of one commit, fetched in turns, since the first ones say which others are needed.

    Without the Hub, the client refuses a cache that lacks any file that is asked for.
    """

    def __init__(
        self,
        name: str,
        revision: str | None,
        report: Callable[[Progress], None],
        patterns: Sequence[str],
    ) -> None:
        self._name, self._report, self._patterns = name, report, patterns
        self._received = 0
        self.folder = self._download(revision, patterns)

    def add(self, names: Sequence[str], is_optional: bool = False) -> None:
        """Optional files are done without if the Hub cannot be reached."""
        if not (missing := [name for name in names if not (self.folder / name).exists()]):
            return
        # With the earlier patterns, since the client warns the user if none matches a file.
        patterns = [*self._patterns, *map(glob.escape, missing)]
        try:
            # The folder is named for its commit, and the branch may have moved since.
            self._download(self.folder.name, patterns)
        except LoadError as error:
            if not isinstance(error.__cause__, LocalEntryNotFoundError):
                raise
            if not is_optional:
                raise LoadError(
                    f"{self._name} lacks {missing[0]} in the cache, and the Hub cannot be reached: "
                    "check the network, and that HF_HUB_OFFLINE is unset"
                ) from error

    def _download(self, revision: str | None, patterns: Sequence[str]) -> Path:
        name = self._name
        try:
            return Path(
                snapshot_download(
                    name, revision=revision, allow_patterns=list(patterns), tqdm_class=self._bar()
                )
            )
        except GatedRepoError as error:
            advice = "accept its terms on the Hub, then run `hf auth login` or set HF_TOKEN"
            raise LoadError(f"{name} is gated: {advice}") from error
        except RevisionNotFoundError as error:
            raise LoadError(f"{name} has no revision {revision}: check its spelling") from error
        except (RepositoryNotFoundError, HFValidationError) as error:
            advice = "check its spelling, or set HF_TOKEN if it is private"
            message = f"{name} is neither a folder nor a model on the Hub: {advice}"
            raise LoadError(message) from error
        except LoadError:
            raise
        except Exception as error:  # Each version of the client lets its HTTP library's through.
            reason = str(error).strip().partition("\n")[0]
            advice = "check its spelling, the network and the disk"
            message = f"{name} is no folder and did not download ({reason}): {advice}"
            raise LoadError(message) from error

    def _bar(self) -> type[Any]:
        """The Hub client tells its progress only to a class of progress bar."""
        earlier = self._received

        def note(done: int, total: int) -> None:
            # One bar counts bytes received and another bytes written. Either may be ahead.
            if earlier + done > self._received:
                self._received = earlier + done
                self._report(Progress("download", earlier + done, earlier + max(done, total)))

        class Bar(tqdm):  # type: ignore[type-arg]
            monitor_interval = 0  # The monitor is a thread that would outlive the engine.

            def __init__(self, *args: Any, **kwargs: Any) -> None:
                super().__init__(*args, **{**kwargs, "file": io.StringIO(), "disable": False})

            def display(self, *_: Any, **__: Any) -> None:
                """Nothing is drawn."""

            def update(self, n: float | None = 1) -> None:
                super().update(n or 0)
                if self.unit == "B":
                    note(int(self.n), int(self.total or 0))

        return Bar
