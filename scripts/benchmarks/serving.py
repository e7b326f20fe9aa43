"""The server under load on the loopback interface, beside `predict` and a plain timm server.

    serving.py RUN_DIR CLASS_DIRECTORIES [--peer-python PYTHON] [--requests 1000]

Sixteen clients each send one image at a time. They share the cores with the server.
"""

import argparse
import socket
import subprocess
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.client import HTTPConnection
from pathlib import Path

import numpy as np
import psutil
from measure import FINETUNE, has_bfloat16, print_table

import finetune

CLIENT_COUNT, HOST, STARTUP_TIMEOUT_SECONDS = 16, "127.0.0.1", 120


def find_free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return listener.getsockname()[1]


def wait_until_listening(server: subprocess.Popen[bytes], port: int) -> None:
    deadline = time.monotonic() + STARTUP_TIMEOUT_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(ConnectionRefusedError), socket.create_connection((HOST, port)):
            return
        time.sleep(0.05)
    raise SystemExit(f"{server.args!r} did not start.")


def measure_server(command: Sequence[object], port: int, images: Sequence[bytes]) -> list[str]:
    """Return the images per second, two latencies, and the memory after each quarter."""
    state = threading.local()

    def post_image(image: bytes) -> float:
        state.connection = getattr(state, "connection", None) or HTTPConnection(HOST, port)
        start = time.perf_counter()
        state.connection.request("POST", "/predict", image)
        response = state.connection.getresponse()
        if (body := response.read()) and response.status != 200:
            raise SystemExit(f"the server responded with {response.status}: {body!r}")
        return time.perf_counter() - start

    with subprocess.Popen([*map(str, command)]) as server:
        try:
            wait_until_listening(server, port)
            with ThreadPoolExecutor(CLIENT_COUNT) as pool:
                list(pool.map(post_image, images[: 2 * CLIENT_COUNT]))
                start, latencies, memory = time.perf_counter(), [], []
                for count, latency in enumerate(pool.map(post_image, images), 1):
                    latencies.append(latency)
                    if count % (len(images) // 4) == 0:
                        memory.append(psutil.Process(server.pid).memory_info().rss // 10**6)
                rate = len(images) / (time.perf_counter() - start)
        finally:
            server.terminate()
    percentiles = (f"{1000 * value:.0f}" for value in np.percentile(latencies, [50, 99]))
    return [f"{rate:.1f}", *percentiles, ", ".join(map(str, memory))]


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("run", type=finetune.load)
    parser.add_argument("images", type=Path)
    parser.add_argument("--peer-python", help="a Python that has what timm_server.py needs")
    parser.add_argument("--requests", type=int, default=1000)
    args = parser.parse_args()
    files = [path.read_bytes() for path in sorted(args.images.glob("*/*.jpg"))]
    images, port = [files[n % len(files)] for n in range(args.requests)], find_free_port()

    args.run.predict(images[:401])  # more than a small input, so that it loads the same model
    start = time.perf_counter()
    count = len(args.run.predict(images[:1000]))
    rows = [["predict", f"{count / (time.perf_counter() - start):.1f}", "", "", ""]]
    command = [*FINETUNE, "serve", f"run={args.run.path}", f"port={port}"]
    rows.append(["serve", *measure_server(command, port, images)])
    if args.peer_python:
        backbones, port = args.run.metadata.backbones, find_free_port()
        command = [args.peer_python, str(Path(__file__).with_name("timm_server.py"))]
        command += [",".join(backbone.weights.source for backbone in backbones)]
        command += [",".join(str(backbone.size) for backbone in backbones)]
        command += ["bfloat16" if has_bfloat16() else "float32", str(port)]
        rows.append(["FastAPI and timm", *measure_server(command, port, images[:400])])
    print_table(["", "images per second", "median ms", "99th percentile", "MB by quarter"], rows)


if __name__ == "__main__":
    main()
