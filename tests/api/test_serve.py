"""How the server process starts and ends."""

import signal
import subprocess

import openai
import pytest
from websockets.exceptions import ConnectionClosedOK

from tests.support import SMOLLM
from tests.support.server import HEADRACE, read_until, run_server, strict_json

ENDLESS = {"type": "response.create", "prompt": "Once", "ignore_eos": True}


def test_a_server_is_healthy_once_loaded_and_sigterm_ends_its_streams_properly(tmp_path):
    flags = ["--served-model-name", "smol", "--context-length", "4096", "--no-overlap"]
    with run_server(tmp_path, SMOLLM, *flags) as server:
        assert server.request("/health")[0] == 503
        status, _, data = server.request("/v1/completions", {"prompt": "Once"})
        assert (status, strict_json(data)["error"]["type"]) == (503, "server_error")
        server.wait_ready()
        assert server.request("/health")[0] == 200

        client = openai.OpenAI(base_url=server.base_url, api_key="unused")
        assert [(model.id, model.max_model_len) for model in client.models.list()] == [
            ("smol", 4096)
        ]
        with client, client.responses.connect() as socket:
            chunks = client.completions.create(
                model="smol", prompt="Once", stream=True, extra_body={"ignore_eos": True}
            )
            socket.send(ENDLESS)
            socket.send(ENDLESS)
            read_until(socket, {"response.output_text.delta"})

            server.process.terminate()

            assert read_until(socket)[-1].response.error.code == "server_error"
            assert [event.status for event in read_until(socket)] == [503]
            with pytest.raises(ConnectionClosedOK, match="1001"):
                socket.recv()
            with pytest.raises(openai.APIError) as ending:
                list(chunks)
            assert ending.value.code == "engine_unavailable"
        assert server.process.wait() == 0
        assert "Traceback" not in server.log


def test_ctrl_c_during_loading_exits_without_finishing_it(tmp_path):
    with run_server(tmp_path, SMOLLM) as server:
        server.process.send_signal(signal.SIGINT)

        assert server.process.wait() == 130
        assert len(server.log.splitlines()) == 1


def test_a_busy_port_fails_with_one_line(server):
    port = server.url.rpartition(":")[2]

    done = subprocess.run(
        [HEADRACE, "serve", SMOLLM, "--port", port], capture_output=True, text=True
    )

    [line] = done.stderr.splitlines()
    assert done.returncode == 1
    assert "--port" in line


def test_a_model_that_cannot_load_fails_with_one_line(tmp_path):
    with run_server(tmp_path, tmp_path) as server:
        assert server.process.wait() == 1

    _listening, failure = server.log.splitlines()
    assert "config.json" in failure
