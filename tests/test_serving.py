"""The HTTP server, on loopback ports that the tests open."""

import io
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection

import pytest
from PIL import Image

import finetune
from finetune import FinetuneError
from finetune.inference.predictor import Predictor
from finetune.serving import server, uploads
from tests.helpers import CLASS_COLORS, create_image, run_cli, serve_run


@pytest.fixture(scope="module")
def run(image_directory, tiny_model_overrides, tmp_path_factory):
    output = tmp_path_factory.mktemp("run")
    return finetune.train(image_directory, "keras", tiny_model_overrides[1:], output=output)


@pytest.fixture(scope="module")
def client(run):
    with serve_run(run) as client:
        yield client


def encode_image(image, format="png", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


RED = encode_image(create_image(1, CLASS_COLORS["red"]))


def wait_until(condition, timeout=30):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def test_a_body_is_decoded_as_predict_decodes_it(client, run):
    exif = Image.Exif()
    exif[0x0112] = 6
    content = encode_image(create_image(3, size=(90, 40)), "jpeg", exif=exif)
    [served] = client.post("/predict?top_k=2", content=content).json()["predictions"]
    [expected] = run.predict(content, top_k=2)
    assert dict(served["top"]) == pytest.approx(dict(expected.top), abs=1e-5)


def test_an_unreadable_file_among_others_gets_an_error_field(client):
    files = [("a", ("notes.txt", b"text")), ("b", ("red.png", RED))]
    first, second = client.post("/predict", files=files).json()["predictions"]
    assert (first["path"], first["label"], second["label"]) == ("notes.txt", None, "red")
    assert "not an image" in first["error"] and second["error"] is None


def test_a_path_in_a_request_is_never_opened(client, image_directory):
    path = str(next(image_directory.glob("test/red/*")))
    for options in ({"content": path}, {"json": {"path": path}}, {"files": {"f": (path, b"")}}):
        assert client.post("/predict", **options).status_code == 422


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        ({"content": b""}, 422, "the file is empty"),
        ({"content": RED[:200]}, 422, "damaged"),
        ({"content": encode_image(Image.new("1", (9000, 9000)))}, 422, "limit of 64 megapixels"),
        ({"files": {"field": (None, "text")}}, 400, "no file"),
        ({"files": [("f", ("a.png", b"a"))] * 257}, 400, "256"),
        ({"content": b"x", "headers": {"content-type": "multipart/form-data"}}, 400, "boundary"),
        ({"content": RED, "params": {"top_k": 0}}, 422, "top_k"),
    ],
)
def test_bad_input_gets_a_client_error_with_a_message(client, options, status, message):
    response = client.post("/predict", **options)
    assert response.status_code == status and message in response.text
    assert client.post("/predict", content=RED).status_code == 200


@pytest.mark.parametrize("is_chunked", [False, True])
def test_an_oversized_body_is_rejected(client, monkeypatch, is_chunked):
    monkeypatch.setattr(uploads, "MAX_BODY_BYTES", len(RED) - 1)
    response = client.post("/predict", content=iter([RED]) if is_chunked else RED)
    assert response.status_code == 413 and "limit" in response.json()["detail"]


def test_concurrent_requests_are_batched_and_a_full_queue_is_rejected(run, monkeypatch):
    predictor, batch_sizes, is_released = run.get_predictor("float32"), [], threading.Event()

    def predict_when_released(pixels):
        batch_sizes.append(len(pixels))
        assert is_released.wait(30)
        return predictor.predict_with_flags(pixels)

    monkeypatch.setattr(uploads, "MAX_PENDING_IMAGES", 6)
    images = {name: encode_image(create_image(2, color)) for name, color in CLASS_COLORS.items()}
    names = [*images] * 3
    with serve_run(run, Predictor(predict_when_released)) as client, ThreadPoolExecutor(9) as pool:
        futures = [pool.submit(client.post, "/predict", content=images[name]) for name in names]
        wait_until(lambda: sum(future.done() for future in futures) == 3)
        assert client.get("/health").json() == {"status": "ok"}
        is_released.set()
        responses = [future.result() for future in futures]
        assert client.post("/predict", content=RED).status_code == 200
    assert sorted(response.status_code for response in responses) == [200] * 6 + [503] * 3
    for name, response in zip(names, responses, strict=True):
        assert response.status_code == 503 or response.json()["predictions"][0]["label"] == name
    assert max(batch_sizes) > 1


def test_the_metadata_and_the_openapi_description(client, run, tiny_model_overrides):
    metadata = client.get("/metadata")
    assert metadata.json()["classes"] == run.classes and "tiny.keras" not in metadata.text
    assert {*client.get("/openapi.json").json()["paths"]} == {"/predict", "/health", "/metadata"}


def test_the_page_shows_a_prediction_or_the_error(client, browser):
    page = browser.new_page()
    page.goto(str(client.base_url))
    page.set_input_files("#file", {"name": "a.png", "mimeType": "image/png", "buffer": RED})
    assert page.locator("dd").first.inner_text() == "red"
    page.set_input_files("#file", {"name": "a.txt", "mimeType": "text/plain", "buffer": b"text"})
    page.get_by_text("not an image").wait_for()
    assert not page.locator("dd").count()


def test_the_command_starts_without_tensorflow_and_drains_on_sigterm(default_run):
    code = (
        "import sys; from finetune.cli.main import main; main()\n"
        "assert 'tensorflow' not in sys.modules"
    )
    command = [sys.executable, "-c", code, "serve", f"run={default_run.path}", "port=0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            port = int(re.search(r"http://127.0.0.1:(\d+)", process.stderr.readline())[1])
            pending, other = (HTTPConnection("127.0.0.1", port, timeout=60) for _ in range(2))
            pending.request("POST", "/predict", RED[:100], {"Content-Length": str(len(RED))})
            other.request("GET", "/health")
            assert other.getresponse().read()
            process.send_signal(signal.SIGTERM)
            assert other.sock.recv(1) == b""  # the shutdown closes idle connections first
            pending.send(RED[100:])
            assert b'"label":"red"' in pending.getresponse().read()
            assert (process.wait(60), process.stderr.read()) == (0, "")
        finally:
            process.kill()


def test_an_export_is_served_and_evaluated(run, image_directory, monkeypatch, capsys):
    run_cli("export", f"run={run.path}", "format=onnx", "output=model.onnx")
    assert re.search(r"Wrote \S*model.onnx \([\d.]+ [kKM]B\)", capsys.readouterr().err)
    metrics = run.evaluate(image_directory, ["export=model.onnx"])
    assert metrics["loss"] == pytest.approx(run.metrics["test"]["loss"], abs=1e-4)
    models = []
    monkeypatch.setattr(server, "run_server", lambda load_model, *_: models.append(load_model()))
    run_cli("serve", "export=model.onnx")
    [(metadata, predictor)] = models
    assert (metadata.task, metadata.decoder) == (run.task, run.metadata.decoder)
    with serve_run(run, predictor) as client:
        assert client.post("/predict", content=RED).json()["predictions"][0]["label"] == "red"


def test_a_port_in_use_is_a_clear_error(run):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        with pytest.raises(FinetuneError, match=f"port={port}: Address already in use"):
            run_cli("serve", f"run={run.path}", f"port={port}")
