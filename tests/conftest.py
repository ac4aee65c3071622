import os

import pytest
import torch
from hypothesis import settings

# Triton reads this when it is first imported, which transformers may do.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

from tests.support.models import random_model, save_model

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("tiny-llama"), random_model())
