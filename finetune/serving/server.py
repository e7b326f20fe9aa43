"""Runs the server until SIGTERM or Ctrl-C, and then finishes the requests that it has accepted."""

import socket
from collections.abc import Callable
from contextlib import suppress

import numpy as np
import uvicorn

from finetune._internal.console import log
from finetune.artifacts.metadata import ModelMetadata
from finetune.errors import FinetuneError
from finetune.inference.predictor import Predictor
from finetune.serving.app import create_app

_DRAIN_SECONDS = 25  # Kubernetes and ECS send SIGKILL 30 seconds after SIGTERM


def run_server(
    load_model: Callable[[], tuple[ModelMetadata, Predictor]], host: str, port: int
) -> None:
    """The port is bound first, so that a conflict is reported before the model loads."""
    with _bind_socket(host, port) as listener:
        metadata, predictor = load_model()
        shape = metadata.decoder.geometry.shape
        predictor(np.zeros((1, *shape, 3), np.uint8))  # the first call is the slowest
        config = uvicorn.Config(
            create_app(metadata, predictor),
            log_level="warning",
            timeout_graceful_shutdown=_DRAIN_SECONDS,
        )
        listener.listen(config.backlog)
        address = f"[{host}]" if ":" in host else host
        log.info(f"Serving on http://{address}:{listener.getsockname()[1]}")
        with suppress(KeyboardInterrupt):  # uvicorn raises the signal again after it has drained
            uvicorn.Server(config).run([listener])


def _bind_socket(host: str, port: int) -> socket.socket:
    # asyncio disables Nagle's algorithm only on sockets whose protocol is explicitly TCP.
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise FinetuneError(
            f"cannot listen on host={host} port={port}: {error.strerror}.\n"
            "Choose another port, or an address of this machine."
        ) from error
    return listener
