"""Running an ONNX model on all cores, without TensorFlow."""

import math
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, pairwise
from pathlib import Path

import numpy as np

from finetune._internal.onnx_runtime import create_onnx_session
from finetune._internal.parallel import count_cores

INPUT_NAME, FEATURES_NAME = "pixels", "features"
_CHUNK_SIZE = 4  # more images do not fit in a core's caches


class OnnxSession:
    """Divides a batch among the cores, which is faster than parallelizing each layer.

    An `is_int8` model quantizes by its input's range, so it runs on one image at a time. It also
    uses the faster tanh form of GELU, whose error is far below that of int8.
    """

    def __init__(self, model: Path | bytes, is_int8: bool = False) -> None:
        self._chunk_size = 1 if is_int8 else _CHUNK_SIZE
        intra_op_threads = math.ceil(count_cores() / 8)
        self._session = create_onnx_session(model, intra_op_threads, is_int8)
        self._pool = ThreadPoolExecutor(count_cores() // intra_op_threads)
        self.metadata: dict[str, str] = self._session.get_modelmeta().custom_metadata_map

    def __call__(self, inputs: np.ndarray) -> dict[str, np.ndarray]:
        return next(self.stream([inputs]))

    def stream(self, batches: Iterable[np.ndarray]) -> Iterator[dict[str, np.ndarray]]:
        """Yield each batch's outputs. The next batch is queued first, so that no core waits."""
        names = [output.name for output in self._session.get_outputs()]
        for results, _ in pairwise(chain(map(self._submit_batch, batches), [iter(())])):
            yield dict(zip(names, map(np.concatenate, zip(*results, strict=True)), strict=True))

    def _submit_batch(self, inputs: np.ndarray) -> Iterator[list[np.ndarray]]:
        count = max(math.ceil(len(inputs) / self._chunk_size), min(len(inputs), count_cores()))
        chunks = np.array_split(inputs, count)
        return self._pool.map(lambda x: self._session.run(None, {INPUT_NAME: x}), chunks)
