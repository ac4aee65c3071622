"""Finding the files of a model that are read, and reading its JSON files."""

import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from headrace.errors import LoadError
from headrace.model.hub import HubDownload
from headrace.options import EngineOptions
from headrace.results import Progress

# No pickles and no code, and none of the other formats that a repository may also hold.
# transformers downloads all of these too, so a cache that it filled will do without the Hub.
CONFIG_FILES = ("config.json", "generation_config.json")
INDEX_FILE = "model.safetensors.index.json"
TOKENIZER_FILES = (
    "config.json",  # It says which tokenizer is meant, where the others do not.
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
)
_WEIGHTS_FILE = "model.safetensors"

# These only stand in for others, and transformers may have left them out.
PROCESSOR_TEMPLATE_FILE = "chat_template.json"
VOCABULARY_FILES = ("vocab.json", "merges.txt", "tekken.json")
_SENTENCEPIECE_FILE = "tokenizer.model"


class NotImplementedHere(LoadError):
    """headrace's own kernels cannot run the model. transformers perhaps can."""


def find_model(
    name: str, revision: str | None, report: Callable[[Progress], None], config_only: bool = False
) -> Path:
    """A folder as it is, or a Hub model's folder once it is downloaded."""
    if folder := _local_folder(name, "config.json and the safetensors"):
        return folder
    if config_only:
        return HubDownload(name, revision, report, CONFIG_FILES).folder
    wanted = (*CONFIG_FILES, *TOKENIZER_FILES, _WEIGHTS_FILE, INDEX_FILE)
    download = HubDownload(name, revision, report, wanted)
    download.add(_shards(download.folder))
    _add_stand_ins(download)
    return download.folder


def find_tokenizer(
    model: str, options: EngineOptions, report: Callable[[Progress], None]
) -> Path | None:
    """The folder of the option `tokenizer`, if that is set."""
    if not (name := options.tokenizer):
        return None
    # Another repository would not have the model's revision.
    revision = options.revision if name == model else None
    try:
        if folder := _local_folder(name, "the tokenizer's files"):
            return folder
        download = HubDownload(name, revision, report, TOKENIZER_FILES)
        _add_stand_ins(download)
    except LoadError as error:
        raise LoadError(f"the tokenizer {error}") from error
    return download.folder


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


def _local_folder(name: str, contents: str) -> Path | None:
    # Unlike Path's methods, these do not raise on a name that is too long or an unknown user.
    if os.path.isfile(folder := os.path.expanduser(name)):
        raise LoadError(f"{name} is a file: give the folder with {contents}")
    return Path(folder) if os.path.isdir(folder) else None


def _shards(folder: Path) -> list[str]:
    """Whoever reads the weights says what is wrong with an index that names none."""
    if (folder / _WEIGHTS_FILE).exists() or not (folder / INDEX_FILE).exists():
        return []
    shards = read_json(folder / INDEX_FILE).get("weight_map")
    names = set(map(str, shards.values())) if isinstance(shards, dict) else ()
    return sorted(name for name in names if name.endswith(".safetensors"))


def _add_stand_ins(download: HubDownload) -> None:
    stand_ins = {
        "tokenizer.json": [*VOCABULARY_FILES, _SENTENCEPIECE_FILE],
        "chat_template.jinja": [PROCESSOR_TEMPLATE_FILE],
    }
    absent = [name for name in stand_ins if not (download.folder / name).exists()]
    download.add([other for name in absent for other in stand_ins[name]], is_optional=True)
