import pytest
from structlog.testing import capture_logs

from headrace import Progress
from headrace.api.logs import ProgressBars, ProgressLines, without_message

START_UP = [
    Progress(phase, done, 10**8) for phase in ("download", "load") for done in (0, 10**7, 10**8)
]


def test_a_terminal_gets_a_full_bar_for_each_phase(capsys):
    bars = ProgressBars()
    for progress in START_UP:
        bars.update(progress)
    bars.close()

    shown = capsys.readouterr().err
    assert "download: 100%" in shown
    assert "load: 100%" in shown.replace("download", "")


def test_a_file_gets_occasional_lines():
    lines = ProgressLines()
    with capture_logs() as logged:
        for progress in [Progress("download", 800, 900), *START_UP]:
            lines.update(progress)

    assert [(entry["event"], entry["total_mb"]) for entry in logged] == [
        ("download", 100),
        ("load", 100),
    ]


def test_a_traceback_has_places_and_types_but_no_messages():
    prompt = "private"

    def parse():
        raise KeyError(prompt)

    with pytest.raises(KeyError) as raised:
        parse()
    shown = without_message(ExceptionGroup(prompt, [raised.value]))

    assert "in parse" in shown
    assert shown.endswith("KeyError\nExceptionGroup")
    assert prompt not in shown
