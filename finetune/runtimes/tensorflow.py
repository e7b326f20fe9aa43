"""The TensorFlow runtime, for any precision and any device."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from threading import Lock
from typing import Any

import numpy as np
import tensorflow as tf

from finetune._internal.console import log
from finetune._internal.tensorflow_setup import MIN_BATCH_SIZE, disable_tf32
from finetune.backbones.graph import Graph
from finetune.backbones.pooling import compute_features
from finetune.runtimes import BATCH_SIZE, gpu
from finetune.runtimes.folding import FoldedGraph
from finetune.runtimes.subgraph import SubgraphExtractor

_TRACING_LOCK = Lock()  # tracing sets the dtype policy of layers that extractors may share
_BATCHES_IN_FLIGHT = 3  # one each in the transfer to the device, the computation and the read-back
_BATCH_MULTIPLIERS = {30e9: 4, 15e9: 2}  # by GPU memory in bytes; the plan's batch suits 8 GB


class TensorFlowExtractor(SubgraphExtractor):
    """Pads every batch to one shape, so that an image's features do not depend on its batch."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Each worker extracts its features alone, so only one machine's devices divide a batch.
        if not isinstance(self.strategy, tf.distribute.MirroredStrategy):
            self.strategy = tf.distribute.get_strategy()
        self._gpu, self._device_batch_size = gpu.find_gpu(), max(self.batch_size, MIN_BATCH_SIZE)
        # A small batch was requested for few images, and tracked weights share the GPU with `fit`.
        if self._gpu and self.batch_size > BATCH_SIZE and not self.track_weights:
            memory = gpu.read_gpu_memory()
            multipliers = (n for minimum, n in _BATCH_MULTIPLIERS.items() if memory >= minimum)
            self._device_batch_size *= next(multipliers, 1)
        self.batch_size = self._device_batch_size * self.strategy.num_replicas_in_sync
        self._steps: dict[tuple[int, ...], Callable[[tf.Tensor], tf.Tensor]] = {}
        self._lock = Lock()  # Two threads must never share a step: oneDNN's kernels can crash.

    def build_graph(self, x: tf.Tensor) -> tf.Tensor:
        """Return the float32 features of `x`, inside a `tf.function`."""

        def run_folded(graph: Graph, x: tf.Tensor) -> tf.Tensor:
            return FoldedGraph(graph, self.dtype, self.track_weights)(x)

        if not self.start:
            x = tf.image.resize(x, self.backbone.shape) if x.shape[1] > self.input_size else x
            x = self.backbone.normalize_pixels(x)
        if not self.feature_layers:
            return tf.cast(run_folded(self.subgraph, x), tf.float32)
        graph, layers = self.backbone.graph, self.feature_layers
        return tf.concat(compute_features(graph, layers, x, run_folded, self.start), 1)

    def extract(self, batches: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        """On a GPU, one batch computes while other threads wait for their transfers."""
        arrays = map(np.asarray, batches)
        # The first batch traces and tunes the step. It runs alone, so that timers can exclude it.
        yield from map(self, islice(arrays, 1 if self._gpu else None))
        with ThreadPoolExecutor(_BATCHES_IN_FLIGHT) as pool:
            yield from pool.map(self, arrays, buffersize=_BATCHES_IN_FLIGHT)

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        while True:
            shape = (self._device_batch_size, *inputs.shape[1:])
            # A GPU tunes its kernels for each shape, which takes longer than computing the padding.
            is_small_batch = not self._gpu or self._device_batch_size <= BATCH_SIZE
            if len(inputs) == 1 and is_small_batch and shape not in self._steps:
                shape = (MIN_BATCH_SIZE, *shape[1:])
            try:
                return self._run_in_chunks(inputs, shape)
            except tf.errors.ResourceExhaustedError:
                if shape[0] == MIN_BATCH_SIZE:
                    raise
                self._halve_batch_size(shape[0])

    def _halve_batch_size(self, failed_size: int) -> None:
        with self._lock:
            if failed_size == self._device_batch_size:  # otherwise another thread has halved it
                self._device_batch_size = size = max(MIN_BATCH_SIZE, failed_size // 2)
                self._steps.clear()
                log.info(f"The device ran out of memory, so the batch size is now {size}.")

    def _run_in_chunks(self, inputs: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        replica_count, outputs = self.strategy.num_replicas_in_sync, []
        step_size = shape[0] * replica_count
        for offset in range(0, len(inputs), step_size):
            chunk = inputs[offset : offset + step_size]
            if len(chunk) < step_size:
                chunk = np.resize(chunk, (step_size, *shape[1:]))
            with tf.device(self._gpu if self._gpu and replica_count == 1 else "CPU:0"):
                tensor = tf.identity(chunk)
            with self._lock, disable_tf32():  # a GPU's step returns once its kernels are queued
                if shape not in self._steps:
                    self._steps[shape] = self._compile_step(tf.TensorSpec(shape, inputs.dtype))
                outputs.append(self._steps[shape](tensor))
        return np.concatenate([*map(np.asarray, outputs)])[: len(inputs)]

    def _compile_step(self, spec: tf.TensorSpec) -> Callable[[tf.Tensor], tf.Tensor]:
        strategy = self.strategy
        if strategy.num_replicas_in_sync == 1:
            with _TRACING_LOCK:
                return tf.function(self.build_graph, autograph=False).get_concrete_function(spec)

        @tf.function(autograph=False)
        def run_on_replicas(inputs: tf.Tensor) -> tf.Tensor:
            chunks = tf.split(inputs, strategy.num_replicas_in_sync)
            shards = strategy.experimental_distribute_values_from_function(
                lambda context: chunks[context.replica_id_in_sync_group]
            )
            step = tf.autograph.experimental.do_not_convert(lambda x: self.build_graph(x))
            return tf.concat(strategy.experimental_local_results(strategy.run(step, (shards,))), 0)

        return run_on_replicas
