"""What the names of GGUF files say: which are parts of one model, and how each is quantized."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from headrace.errors import LoadError

MAGIC = b"GGUF"
_ENDING = re.compile(r"(?:-(\d{5})-of-(\d{5}))?\.gguf\Z", re.IGNORECASE)
# Vision encoders, draft layers and calibration data lie beside models, under similar names.
_COMPANION = re.compile(r"mmproj|(^|/)mtp-|(^|[/.])imatrix[^/-]*\Z", re.IGNORECASE)
_TAG = re.compile(r"(?<![a-z\d])([it]?q\d|b?f\d\d|(mx|nv)?fp\d)\w*", re.IGNORECASE)


def is_gguf(path: str) -> bool:
    """Of a file that exists. Some tools name theirs for a hash."""
    if _ENDING.search(path):
        return True
    try:
        with open(path, "rb") as file:
            return file.read(len(MAGIC)) == MAGIC
    except OSError as error:
        raise LoadError(f"cannot read {path}: {error.strerror}") from error


def short_name(model: str) -> str:
    """Of a GGUF file, its name without the folder and the ending. Other models keep theirs."""
    is_file = _ENDING.search(model) and os.path.isfile(os.path.expanduser(model))
    return _ENDING.sub("", Path(model).name) if is_file else model


def split_names(name: str) -> list[str]:
    """All the files of the model that this file belongs to."""
    ending = _ENDING.search(name)
    if not ending or not ending[2] or not 0 < int(ending[1]) <= int(ending[2]):
        return [name]
    before, after = name[: ending.start(1)], name[ending.end(1) :]
    return [f"{before}{number:05}{after}" for number in range(1, int(ending[2]) + 1)]


def models_among(names: Iterable[str]) -> list[str]:
    """The first file of each. Of a model that is there both whole and split, the whole one."""
    files = [name for name in names if _ENDING.search(name) and not _COMPANION.search(name)]
    by_stem = {_ENDING.sub("", name): name for name in sorted(files, key=len, reverse=True)}
    return sorted(split_names(name)[0] for name in by_stem.values())


def pick(repository: str, tag: str, names: list[str]) -> str:
    """`tag` is a quantization such as Q4_K_M, or a file's name."""
    if tag in names and _ENDING.search(tag):
        return split_names(tag)[0]
    if not (models := models_among(names)):
        raise LoadError(f"{repository} has no GGUF file to pick with :{tag}: leave that out")
    found = _tagged(tag, models)
    if len(found) > 1:
        raise LoadError(
            f"{repository} has several files for {tag}: put one of {_listed(found)} after the colon"
        )
    if not found:
        raise LoadError(f"{repository} has no file for {tag}: {tag_advice(repository, models)}")
    return found[0]


def tag_advice(repository: str, models: list[str]) -> str:
    def tag_of(model: str) -> str:
        tags = [match[0] for match in _TAG.finditer(model)]
        return tags[-1] if tags and _tagged(tags[-1], models) == [model] else model

    tags = list(map(tag_of, models))
    usual = next((tag for tag in tags if tag.upper() == "Q4_K_M"), tags[0])
    return f"choose among {_listed(tags)}, as in {repository}:{usual}"


def _tagged(tag: str, models: list[str]) -> list[str]:
    # Q4_K is not Q4_K_M, and F16 is not BF16.
    pattern = re.compile(rf"(?<![a-z\d]){re.escape(tag)}[-.]", re.IGNORECASE)
    return [model for model in models if pattern.search(model.rpartition("/")[2])]


def _listed(names: list[str], most: int = 30) -> str:
    return ", ".join(names[:most]) + (" and others" if len(names) > most else "")
