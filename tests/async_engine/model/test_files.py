"""Finding a model, with a stand-in for the Hub on loopback, and reading its JSON files."""

import functools
import hashlib
import json
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants, snapshot_download

from headrace.errors import LoadError
from headrace.model import files
from headrace.model.files import find_model, read_json

COMMIT = "c" * 40
WANTED = {"config.json": b"{}", "merges.txt": b"a b", "model.safetensors": bytes(5000)}
UNWANTED = ("pytorch_model.bin", "modeling.py", "consolidated.safetensors", "onnx/config.json")
REPOSITORY = WANTED | dict.fromkeys(UNWANTED, b"unwanted")


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path.partition("?")[0]
        if "/acme/typo" in path:
            self.reply(404, X_Error_Code="RepoNotFound")
        elif "/revision/typo" in path:
            self.reply(404, X_Error_Code="RevisionNotFound")
        elif "/tree/" in path:
            tree = [
                {"type": "file", "path": name, "size": len(content), "oid": digest(content)}
                for name, content in REPOSITORY.items()
            ]
            self.reply(200, json.dumps(tree).encode())
        elif path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in REPOSITORY]
            self.reply(200, json.dumps({"id": "x", "sha": COMMIT, "siblings": siblings}).encode())
        elif "/acme/gated" in path:
            self.reply(401, X_Error_Code="GatedRepo")
        else:
            content = REPOSITORY[path.partition(f"{COMMIT}/")[2]]
            self.reply(200, content, ETag=digest(content), X_Repo_Commit=COMMIT)

    do_HEAD = do_GET

    def reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command == "GET" and not self.path.startswith("/acme/dropped"):
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def digest(content):
    return hashlib.sha1(content).hexdigest()


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        endpoint = f"http://127.0.0.1:{server.server_port}"
        download = functools.partial(
            snapshot_download, endpoint=endpoint, cache_dir=tmp_path / "cache", token=False
        )
        monkeypatch.setattr(files, "snapshot_download", download)
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        connect = socket.create_connection

        def connect_to_stand_in(address, *args, **kwargs):
            if address != server.server_address:
                pytest.fail(f"the Hub client tried to reach {address}")
            return connect(address, *args, **kwargs)

        monkeypatch.setattr(socket, "create_connection", connect_to_stand_in)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(time, "sleep", lambda _: None)  # The client waits between retries.
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def find(name, revision=None):
    return find_model(name, revision, lambda _: None)


def stop(hub):
    hub.shutdown()
    hub.server_close()


def test_download_takes_only_what_is_read_and_reports_quietly(capfd):
    reports = []
    folder = find_model("acme/tiny", None, reports.append)

    assert {path.name: path.read_bytes() for path in folder.iterdir()} == WANTED
    size = sum(map(len, WANTED.values()))
    assert (reports[-1].phase, reports[-1].done, reports[-1].total) == ("download", size, size)
    assert capfd.readouterr() == ("", "")


def test_downloaded_model_is_found_without_the_hub(hub):
    folder = find("acme/tiny")
    stop(hub)
    assert find("acme/tiny") == folder
    with pytest.raises(LoadError, match="acme/other is no folder and did not download"):
        find("acme/other")


def test_progress_callback_can_cancel_a_download():
    def cancel(_):
        raise LoadError("cancelled")

    with pytest.raises(LoadError, match=r"^cancelled$"):
        find_model("acme/tiny", None, cancel)


@pytest.mark.parametrize(
    ("name", "revision", "message"),
    [
        ("acme/typo", None, "neither a folder nor a model on the Hub"),
        ("./no/such/folder", None, "neither a folder nor a model on the Hub"),
        ("acme/tiny", "typo", "no revision typo"),
        ("acme/gated", None, "is gated"),
        ("acme/dropped", None, "did not download"),
    ],
)
def test_failure_is_one_line_that_names_the_model(name, revision, message):
    with pytest.raises(LoadError, match=rf"^{name} .*{message}.*\Z"):
        find(name, revision)


def test_folder_may_be_under_the_home_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "my model").mkdir()
    assert find("~/my model/") == tmp_path / "my model"


def test_file_given_for_its_folder_is_explained(tmp_path):
    (tmp_path / "model.gguf").touch()
    with pytest.raises(LoadError, match=r"model\.gguf is a file"):
        find(str(tmp_path / "model.gguf"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_is_read_as_windows_tools_save_it(tmp_path, encoding):
    path = tmp_path / "config.json"
    path.write_bytes('{\r\n\t"name": "café"\r\n}\r\n'.encode(encoding))
    assert read_json(path) == {"name": "café"}


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "No such file"), (b"", "not valid"), (b'{\n"a": 1,}', "line 2"), (b"[]", "object")],
)
def test_unreadable_json_is_named(tmp_path, content, message):
    path = tmp_path / "config.json"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(LoadError, match=rf"config\.json.*{message}"):
        read_json(path)
