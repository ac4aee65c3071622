from functools import cache

import pytest
from transformers import AutoTokenizer

from headrace.chat.tokenizer import Tokenizer
from tests.support import GPT2, SMOLLM
from tests.support.tokenizers import hub_tokenizer_folder, save_tokenizer, sentencepiece_backend

load = cache(Tokenizer.load)


@pytest.fixture(scope="session")
def tokenizer_folders(tmp_path_factory):
    return {
        "gpt2": hub_tokenizer_folder(GPT2),
        "smollm": hub_tokenizer_folder(SMOLLM),
        "pieces": save_tokenizer(tmp_path_factory.mktemp("pieces"), sentencepiece_backend()),
    }


@pytest.fixture(scope="session")
def gpt2(tokenizer_folders):
    return load(tokenizer_folders["gpt2"])


@pytest.fixture(scope="session")
def smollm(tokenizer_folders):
    return load(tokenizer_folders["smollm"])


@pytest.fixture(scope="session")
def pieces(tokenizer_folders):
    return load(tokenizer_folders["pieces"])


@pytest.fixture(scope="session", params=["smollm", "pieces"])
def with_oracle(request, tokenizer_folders):
    """One tokenizer of each kind, beside transformers' reading of the same folder."""
    folder = tokenizer_folders[request.param]
    return load(folder), AutoTokenizer.from_pretrained(folder)


@pytest.fixture
def build(tmp_path):
    """Load a variation on the SentencePiece tokenizer."""

    def build(backend=None, **options):
        backend = backend or sentencepiece_backend()
        return Tokenizer.load(save_tokenizer(tmp_path, backend, **options))

    return build
