import json
from pathlib import Path

import pytest

from tests.support import SMOLLM

PROGRAM = Path(__file__).with_name("programs") / "with_agents.py"


@pytest.mark.parametrize("transport", ["websocket", "http", "chat"])
def test_a_tool_is_called_and_its_output_reaches_the_answer(run, server, transport):
    report = json.loads(run("agents", "python", PROGRAM, server.url, SMOLLM, transport))

    assert report["asked"] == ["Paris"]
    assert report["items"] == ["tool_called", "tool_output", "message_output_created"]
    assert "37" in report["answer"]
