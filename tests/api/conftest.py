import pytest
from openai import AsyncOpenAI, OpenAI
from transformers import AutoTokenizer

from tests.support import SMOLLM


def pytest_configure(config):
    # All that the SDK says on each call of `completions.create`.
    config.addinivalue_line("filterwarnings", "ignore:deprecated$:DeprecationWarning")


@pytest.fixture(scope="session")
def client(server):
    with OpenAI(base_url=server.base_url, api_key="unused", max_retries=0) as client:
        yield client


@pytest.fixture
async def async_client(server):
    async with AsyncOpenAI(base_url=server.base_url, api_key="unused", max_retries=0) as client:
        yield client


@pytest.fixture
def socket(client):
    with client.responses.connect() as socket:
        yield socket


@pytest.fixture(scope="session")
def hf_tokenizer():
    return AutoTokenizer.from_pretrained(SMOLLM)
