"""A folder's tokenizer and chat templates, as transformers reads them but for its mistakes."""

import json
from pathlib import Path
from typing import Any

import msgspec
from transformers import AutoTokenizer, TokenizersBackend

from headrace.errors import LoadError
from headrace.model.files import (
    PROCESSOR_TEMPLATE_FILE,
    TOKENIZER_FILES,
    VOCABULARY_FILES,
    read_json,
)
from headrace.model.plain_utf8 import in_plain_utf8

_ADVICE = (
    "put the model's tokenizer.json and tokenizer_config.json there, "
    "or give --tokenizer a folder or a Hub model that has them"
)


class _TokenizerJson(msgspec.Struct):
    decoder: dict[str, Any] | None = None


def read_tokenizer(folder: Path) -> TokenizersBackend:
    if not folder.is_dir():
        raise LoadError(f"there is no folder {folder}: create it and {_ADVICE}")
    with in_plain_utf8(folder, (*TOKENIZER_FILES, *VOCABULARY_FILES)) as plain:
        try:
            source = _as_saved(plain)
        except Exception as error:  # tokenizers reports a broken file as a bare Exception.
            reason = f"{type(error).__name__}: {error}".splitlines()[0].strip()
            reason = reason.replace(str(plain), str(folder))
            raise LoadError(f"no usable tokenizer in {folder} ({reason}): {_ADVICE}") from error
    if not isinstance(source, TokenizersBackend):
        raise LoadError(f"{type(source).__name__} in {folder} is not supported: {_ADVICE}")
    # Given a config.json alone, transformers makes up a tokenizer with only special tokens.
    if source.vocab_size <= len(source.added_tokens_decoder):
        raise LoadError(f"no tokenizer vocabulary in {folder}: {_ADVICE}")
    templates = source.chat_template or {}
    is_lacking = isinstance(templates, dict) and "default" not in templates
    if is_lacking and (default := _overlooked_template(folder)):
        source.chat_template = {**templates, "default": default} if templates else default
    return source


def _as_saved(folder: Path) -> object:
    """The class that the configs name, which knows default tokens, unless it cannot be right."""
    options: dict[str, Any] = {"local_files_only": True, "trust_remote_code": False}
    source = AutoTokenizer.from_pretrained(folder, **options)
    path = folder / "tokenizer.json"
    if path.exists() and not (isinstance(source, TokenizersBackend) and _spells_as(source, path)):
        return TokenizersBackend.from_pretrained(folder, **options)
    return source


def _spells_as(source: TokenizersBackend, path: Path) -> bool:
    """A class takes the vocabulary from tokenizer.json, but has its own way of spelling bytes."""
    saved = msgspec.json.decode(path.read_bytes(), type=_TokenizerJson).decoder
    built = source.backend_tokenizer.decoder
    is_byte_level = built is not None and b'"ByteLevel"' in built.__getstate__()
    return not saved or ('"ByteLevel"' in json.dumps(saved)) == is_byte_level


def _overlooked_template(folder: Path) -> str | None:
    """transformers drops the first beside additional templates. Only processors read the second."""
    for path in (folder / "tokenizer_config.json", folder / PROCESSOR_TEMPLATE_FILE):
        template = read_json(path).get("chat_template") if path.exists() else None
        if template and isinstance(template, str):
            return template
    return None
