"""A scrape still gives the released series, which dashboards and routers name."""

import sys

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.release.surface import WIRE

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
async def scrape(http):
    async with http.get("/metrics") as reply:
        return await reply.text()


@pytest.mark.parametrize("name", WIRE["metrics"])
async def test_a_metric_keeps_its_type_and_labels(engine, scrape, name):
    released = WIRE["metrics"][name]
    assert f"# TYPE {name} {released['type']}" in scrape.splitlines()

    samples = [each for family in text_string_to_metric_families(scrape) for each in family.samples]
    labels = {"model_name": [engine.model], "engine": ["0"], **released.get("labels", {})}
    for suffix in ("_bucket", "_count", "_sum") if released["type"] == "histogram" else ("",):
        series = [sample.labels for sample in samples if sample.name == name + suffix]
        for label, values in labels.items():
            assert set(values) <= {each[label] for each in series}, label


@pytest.mark.skipif(sys.platform != "linux", reason="they are read from /proc")
async def test_the_process_metrics_follow(scrape):
    assert "# TYPE process_resident_memory_bytes gauge" in scrape.splitlines()
