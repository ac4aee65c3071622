from functools import cache

import pytest

from headrace.chat.tokenizer import Tokenizer
from tests.async_engine.text.conftest import (  # noqa: F401
    build,
    pieces,
    smollm,
    tokenizer_folders,
    with_oracle,
)
from tests.support.families import save_family
from tests.support.models import random_model


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    """A tiny model of that family."""
    model = random_model()

    @cache
    def folder_of(family):
        folder = tmp_path_factory.mktemp("family")
        model.save_pretrained(folder)
        return save_family(folder, family)

    return folder_of


@pytest.fixture(scope="session")
def tokenizer_of(folder_of):
    return cache(lambda family: Tokenizer.load(folder_of(family)))
