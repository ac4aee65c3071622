"""Whoever follows docs/getting-started.md sees the output that it shows."""

import shlex

import pytest

from tests.support.manual import blocks_in, output_shown
from tests.support.manual_samples import ADDRESS, SAMPLES, Reader
from tests.support.server import run_server

pytestmark = pytest.mark.anyio

PAGE = "getting-started.md"
START = f"{PAGE}#start-the-server"
STEPS = [f"{PAGE}#{step}" for step in ("stream-a-reply", "interrupt-a-reply", "call-a-tool")]


def test_every_sample_is_run():
    assert [section for section in SAMPLES if section.startswith(f"{PAGE}#")] == STEPS


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Started by the command on the page."""
    command, _ = blocks_in(START)
    program, subcommand, *arguments = shlex.split(command.code)
    assert (program, subcommand) == ("headrace", "serve")
    with run_server(tmp_path_factory.mktemp("getting-started"), *arguments) as started:
        started.wait_ready()
        yield started


def test_the_server_logs_the_lines_shown(server):
    lines = output_shown(START).splitlines()

    for line, expected in zip(lines, ("listening", "ready"), strict=True):
        event, *pairs = shlex.split(line.replace(f"http://{ADDRESS}", server.url))[2:]
        shown = dict(pair.split("=") for pair in pairs)
        logged = server.wait_for_event(expected)
        assert event == expected
        assert shown.keys() == logged.keys() - {"event", "level", "timestamp"}
        for key in shown.keys() - {"device", "seconds", "max_connections"}:  # These vary.
            assert shown[key] == str(logged[key])


async def test_the_samples_as_one_file_print_what_is_shown(server):
    samples = [sample for step in STEPS for sample in SAMPLES[step]]

    ran = await Reader(None, server.url).python(*samples)

    assert ran.printed == "".join(map(output_shown, STEPS))
