"""Downloads from a mock hub on localhost."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlparse

import pytest
from huggingface_hub import constants
from huggingface_hub import logging as hub_logging

from finetune import FinetuneError
from finetune.backbones.download import HubAccessError, fetch_configs, fetch_weights
from finetune.backbones.hub import locate_checkpoint
from finetune.config.compose import load_config
from finetune.config.schema import ModelConfig
from tests.helpers import locate_checkpoint_or_skip

COMMIT = "a" * 40


class MockHubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        path, files = urlparse(self.path).path, self.server.files
        self.server.requested_paths.append(path)
        (status, headers), body = self.server.error_response or (200, {}), b""
        if "/revision/" in path:
            body = json.dumps({"id": "a/b", "sha": COMMIT}).encode()
        elif "/tree/" in path:
            tree = [{"type": "file", "path": n, "size": len(files[n]), "oid": "0"} for n in files]
            body = json.dumps(tree).encode()
        elif (name := path.rpartition("/")[2]) in files:
            body = files[name]
            headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha256(body).hexdigest()}
        self.send_response(status)
        for header in (headers | {"Content-Length": len(body)}).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def mock_hub(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), MockHubHandler) as server:
        server.files, server.requested_paths, server.error_response = {}, [], None
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        address = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("available", "expected"),
    [
        (["model.safetensors", "pytorch_model.bin", "tf_model.h5"], "model.safetensors"),
        (["pytorch_model.bin", "tf_model.h5"], "pytorch_model.bin"),
    ],
)
def test_one_format_is_downloaded_once_and_log_level_is_unchanged(mock_hub, available, expected):
    mock_hub.files = {name: name.encode() for name in available}
    level = hub_logging.get_verbosity()
    directory = fetch_weights("a/b", None)
    assert [path.name for path in directory.iterdir()] == [expected]
    mock_hub.requested_paths.clear()
    assert fetch_weights("a/b", None) == fetch_weights("a/b", COMMIT) == directory
    assert not mock_hub.requested_paths
    assert hub_logging.get_verbosity() == level < hub_logging.ERROR


def test_offline_lookup_finds_a_snapshot_downloaded_by_commit(mock_hub, monkeypatch):
    mock_hub.files = {
        "config.json": b'{"architecture": "resnet18"}',
        "model.safetensors": b"weights",
    }
    snapshot = fetch_weights("a/b", COMMIT)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert fetch_configs("a/b", None) == snapshot
    for repository, revision in (("a/b", "v2"), ("c/d", None)):
        with pytest.raises(FinetuneError, match="not on disk"):
            fetch_configs(repository, revision)


def test_only_indexed_shards_are_downloaded(mock_hub):
    index = {"weight_map": {"a": "one.safetensors", "b": "two.safetensors"}}
    mock_hub.files = {f"{name}.safetensors": name.encode() for name in ("one", "two", "other")}
    mock_hub.files["model.safetensors.index.json"] = json.dumps(index).encode()
    shards = fetch_weights("a/b", None).glob("*.safetensors")
    assert {path.stem for path in shards} == {"one", "two"}


def test_unsupported_architecture_is_rejected_before_download(mock_hub):
    mock_hub.files = {"config.json": b'{"model_type": "swin"}', "model.safetensors": b"gigabytes"}
    with pytest.raises(FinetuneError, match="swin"):
        locate_checkpoint(ModelConfig(name="auto", weights="a/b"))
    assert not any("safetensors" in path for path in mock_hub.requested_paths)


@pytest.mark.parametrize(
    ("status", "code", "reason"),
    [
        (401, "RepoNotFound", "no such repository"),
        (403, "GatedRepo", "gated"),
        (404, "RevisionNotFound", "no revision v2"),
        (403, "", "403 Forbidden"),
    ],
)
def test_access_error_includes_the_reason(mock_hub, status, code, reason):
    mock_hub.error_response = (status, {"X-Error-Code": code})
    with pytest.raises(HubAccessError, match=reason):
        fetch_weights("a/b", "v2")


def test_only_access_errors_skip_tests(mock_hub):
    mock_hub.files = {"model.safetensors": b"damaged"}
    with pytest.raises((FinetuneError, pytest.skip.Exception), match="truncated") as raised:
        locate_checkpoint_or_skip(load_config("model=resnet18", "model.weights=a/b"))
    assert raised.type is FinetuneError
    mock_hub.error_response = (403, {})
    with pytest.raises(pytest.skip.Exception):
        locate_checkpoint_or_skip(load_config("model=resnet18", "model.weights=c/d"))
