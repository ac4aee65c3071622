"""The flags, up to where Ray would start."""

import subprocess
import sys

import pytest

from tests.support.server import run_server

WITHOUT_RAY = "import sys; sys.modules['ray'] = None; from headrace.api.cli import main; main()"


def test_the_command_line_does_not_import_ray():
    code = "import sys, headrace.api.cli; print('ray' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_without_the_extra_the_flag_says_what_to_install(tmp_path):
    command = [sys.executable, "-c", WITHOUT_RAY]
    with run_server(tmp_path, tmp_path, "--replicas", "2", command=command) as server:
        assert server.process.wait() == 1
    _listening, failure = server.log.splitlines()
    assert "pip install 'headrace[ray]'" in failure


@pytest.mark.parametrize(
    ("flag", "advice"),
    [
        ("--device=cuda:1", "CUDA_VISIBLE_DEVICES"),
        ("--ray-address=local", "HOST:PORT"),
        ("--max-running=0", "max_running is 0"),
    ],
)
def test_a_bad_flag_fails_with_one_line(tmp_path, flag, advice):
    with run_server(tmp_path, tmp_path, "--replicas", "2", flag) as server:
        assert server.process.wait() == 1
    _listening, failure = server.log.splitlines()
    assert advice in failure
