import pytest

from tests.release.client import client_of, fake_engine


@pytest.fixture(scope="module")
async def engine_and_device(tiny_llama):
    async with fake_engine(tiny_llama) as both:
        yield both


@pytest.fixture(scope="module")
def engine(engine_and_device):
    return engine_and_device[0]


@pytest.fixture(scope="module")
async def http(engine):
    async with client_of(engine) as http:
        yield http
