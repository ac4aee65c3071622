import json
import os
import pty
import signal
import subprocess
import sys

import pytest
from structlog.testing import capture_logs

from headrace import Progress
from headrace.api.logs import ProgressBars, ProgressLines, without_message

START_UP = [
    Progress(phase, done, 10**8) for phase in ("download", "load") for done in (0, 10**7, 10**8)
]
LOGS_A_FAILURE = """
from headrace.api.logs import configure_logs, log

configure_logs()
log.info("listening", model="two\\nlines")
prompt = "hid" + "den"
try:
    raise OSError("the device is gone")
except OSError as error:
    log.error("the engine failed", exc_info=error)
"""
NOISE = """
import logging, os, signal, sys, threading, warnings
from headrace.api.logs import configure_logs, log

configure_logs("warning")
log.info("below the level")
logging.getLogger("quiet").info("below the level")
logging.getLogger("quiet").error("with %s handler", "no")
logging.getLogger("loud").addHandler(logging.StreamHandler())
logging.getLogger("loud").warning("with its\\nown handler")
warnings.warn("deprecated")
sys.excepthook(None, OSError("uncaught"), None)
thread = threading.Thread(target=int, args=["hid" + "den"])
thread.start()
thread.join()
from huggingface_hub.utils.tqdm import tqdm
list(tqdm(range(3), disable=False))
print("not text: \\udcff", file=sys.stderr)
sys.stderr.write("last words")
os.kill(os.getpid(), signal.SIGKILL)
"""


def test_off_a_terminal_all_that_python_prints_is_json_and_written_by_the_exit(tmp_path):
    with (tmp_path / "log").open("w") as file:
        process = subprocess.Popen([sys.executable, "-c", NOISE], stderr=file, process_group=0)
    assert process.wait() == -signal.SIGKILL
    written = (tmp_path / "log").read_text()
    with pytest.raises(ProcessLookupError):  # No process of its group is left.
        os.killpg(process.pid, 0)

    entries = [json.loads(line) for line in written.splitlines()]
    assert all({"event", "level", "timestamp"} <= entry.keys() for entry in entries)
    library, loud, warning, crash, thread, not_text, last = entries
    assert (library["event"], library["level"]) == ("with no handler", "error")
    assert (loud["event"], loud["text"]) == ("printed", "with its\nown handler")
    assert "UserWarning: deprecated" in warning["text"]
    assert crash["exception"] == "OSError: uncaught"
    assert (thread["level"], thread["exception"][-10:]) == ("error", "ValueError")
    assert (not_text["text"], last["text"]) == ("not text: \udcff", "last words")
    assert "hidden" not in written


def test_off_a_terminal_each_entry_is_one_line_of_json():
    done = subprocess.run([sys.executable, "-c", LOGS_A_FAILURE], capture_output=True, text=True)

    listening, failure = map(json.loads, done.stderr.splitlines())
    assert listening.pop("timestamp").endswith("Z")
    assert listening == {"event": "listening", "level": "info", "model": "two\nlines"}
    assert failure["level"] == "error"
    assert failure["exception"].endswith("OSError: the device is gone")
    assert "hidden" not in done.stderr


def test_a_terminal_gets_readable_lines():
    ours, theirs = pty.openpty()
    with open(ours, "rb", buffering=0) as screen:
        subprocess.run([sys.executable, "-c", LOGS_A_FAILURE], stderr=theirs, check=True)
        os.write(theirs, b"the end")
        shown = b""
        while not shown.endswith(b"the end"):
            shown += screen.read(4096)
        os.close(theirs)

    assert b"the engine failed" in shown
    assert b"\nOSError: the device is gone" in shown
    assert b'"event"' not in shown
    assert b"hidden" not in shown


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
