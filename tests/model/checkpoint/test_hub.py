"""Against a stand-in for the hub that listens on this machine, through the real client."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants, hf_api, snapshot_download
from model_support import ROOT

from mirgemm.model.checkpoint import Checkpoint, CheckpointError

COMMIT, SHARD = "a" * 40, "model-00001-of-00001.safetensors"
FILES = {
    "config.json": (ROOT / "llama-w4a16-ct" / "config.json").read_bytes(),
    "model.safetensors.index.json": json.dumps({"weight_map": {"model.norm.weight": SHARD}}).encode(),
    "chat_template.jinja": b"{{ messages }}",
    SHARD: (ROOT / "llama-w4a16-ct" / "model.safetensors").read_bytes(),
    "original/config.json": b"{ }",
    "original/model.safetensors": b"a second copy",
    "modeling.py": b"",
}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        name = path.partition("/resolve/")[2].partition("/")[2]
        if "/org/missing" in path:
            return self.reply(404, b"{}", {"X-Error-Code": "RepoNotFound"})
        if "/tree/" in path:
            tree = [{"type": "file", "path": n, "size": len(data), "oid": digest(data)} for n, data in FILES.items()]
            return self.reply(200, json.dumps(tree).encode())
        if path.startswith("/api/"):
            info = {"id": "org/model", "sha": COMMIT, "siblings": [{"rfilename": name} for name in FILES]}
            return self.reply(200, json.dumps(info).encode())
        if "/org/gated" in path:
            return self.reply(401, b"{}", {"X-Error-Code": "GatedRepo"})
        if name not in FILES:
            return self.reply(404, b"{}", {"X-Error-Code": "EntryNotFound"})
        if "/org/dropping" in path and self.command == "GET":
            self.send_response(200)
            self.send_header("Content-Length", len(FILES[name]))
            return self.end_headers()
        first, _, last = self.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")
        if self.command == "GET" and not last:
            self.server.fetched.add(name)
        data = FILES[name][int(first) : int(last) + 1 if last else None]
        self.reply(206 if last else 200, data, {"ETag": f'"{digest(FILES[name])}"'})

    do_HEAD = do_GET

    def reply(self, status, data, headers=()):
        self.send_response(status)
        for key, value in {"Content-Length": len(data), "X-Repo-Commit": COMMIT, **dict(headers)}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(data)

    def log_message(self, *_):
        pass


def digest(data):
    return hashlib.sha1(data).hexdigest()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.fetched, address = set(), f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        for name, value in (
            ("ENDPOINT", address),
            ("HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"),
            ("HF_HUB_CACHE", str(tmp_path)),
            ("HF_HUB_OFFLINE", False),
            ("HF_HUB_DISABLE_IMPLICIT_TOKEN", True),
            ("HF_HUB_DISABLE_TELEMETRY", True),
        ):
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setattr(hf_api.api, "endpoint", address)
        yield server
        server.shutdown()


def test_only_what_is_needed_is_fetched_and_then_serves_offline(hub, monkeypatch):
    small = {"config.json", "model.safetensors.index.json", "chat_template.jinja"}
    checkpoint = Checkpoint.open("org/model", weights=False)
    assert checkpoint.has_headers and not checkpoint.has_weights and hub.fetched == small

    with monkeypatch.context() as offline:
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        assert not Checkpoint.open("org/model", weights=False).has_headers
        with pytest.raises(CheckpointError, match=f"org/model|{SHARD}"):
            Checkpoint.open("org/model")

    assert Checkpoint.open("org/model").has_weights and hub.fetched == {*small, SHARD}
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert Checkpoint.open("org/model").has_weights


def test_a_cache_that_another_library_filled_serves_offline(hub, monkeypatch):
    snapshot_download("org/model", allow_patterns=["config.json", "model*"])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert Checkpoint.open("org/model").has_weights


def test_a_connection_that_keeps_dropping(hub, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    with pytest.raises(CheckpointError, match="org/dropping .* cannot be fetched"):
        Checkpoint.open("org/dropping")


@pytest.mark.parametrize(("model", "message"), [("org/gated", "gated.*HF_TOKEN"), ("org/missing", "neither a folder")])
def test_a_repository_out_of_reach(hub, model, message):
    with pytest.raises(CheckpointError, match=message):
        Checkpoint.open(model)
