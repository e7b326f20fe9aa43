"""The Keras model that fine-tuning trains. It shares the variables of the backbone."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count
from typing import Any

import tensorflow as tf
from keras import layers

from finetune._internal.keras_private import DistributedModel
from finetune._internal.tensorflow_setup import MIN_BATCH_SIZE
from finetune.backbones.backbone import Backbone
from finetune.data.device_augmentation import augment_batch
from finetune.data.pipeline import InputWaitTimer
from finetune.runtimes.folding import FoldedGraph

_LOG_INTERVAL_SECONDS = 1.0


@dataclass(frozen=True)
class TrainingLoop:
    """The steps of `fit`. To Keras and its callbacks, one execution of several steps is a batch."""

    image_size: int
    steps_per_epoch: int
    steps_per_execution: int
    timer: InputWaitTimer
    update_learning_rate: Callable[[], None] | None  # traced before each step of an execution

    @property
    def execution_lengths(self) -> list[int]:
        """The number of steps in each execution of an epoch."""
        starts = range(0, self.steps_per_epoch, self.steps_per_execution)
        return [min(self.steps_per_execution, self.steps_per_epoch - start) for start in starts]


class TrainableModel(DistributedModel):
    """From pixels, or from the cached outputs of the layers before `split_index`, to logits."""

    loop: TrainingLoop  # set it before `fit`

    def __init__(
        self,
        backbone: Backbone,
        head: layers.Dense,
        split_index: int,
        is_cached: bool,
        dtype: str,
        batchnorm: str,
    ) -> None:
        super().__init__(name="trainable_model", autocast=False)
        for layer in backbone.graph[:split_index].layers:
            layer.trainable = False
        self.tail_layers = [*backbone.graph[split_index:].layers, head]
        for layer in self.tail_layers:
            is_norm = isinstance(layer, layers.BatchNormalization | layers.Normalization)
            layer.trainable = not (is_norm and batchnorm == "frozen")
        prefix = FoldedGraph(backbone.graph[:split_index], dtype)
        self._prefix = (
            (lambda x: x) if is_cached else (lambda x: prefix(backbone.normalize_pixels(x)))
        )
        self._tail = FoldedGraph(backbone.graph[split_index:], dtype, True, batchnorm)
        self.output_width, self.input_wait_seconds = head.units, 0.0
        self.built = True

    def call(self, x: tf.Tensor, training: bool = False) -> tf.Tensor:
        if is_single := x.shape[0] == 1:
            x = tf.concat([x] * MIN_BATCH_SIZE, 0)
        features = self._tail(tf.stop_gradient(self._prefix(x)), training)
        features = features[:1] if is_single else features
        return self.tail_layers[-1](tf.cast(features, tf.float32))

    def train_step(self, data: Any) -> dict[str, tf.Tensor]:
        return super().train_step(augment_batch(data, self.loop.image_size))

    def make_train_function(self, force: bool = False) -> None:
        """Keras's step, with a marker for the profiler and a timer on the wait for input."""
        loop, step, indices, log_time = self.loop, self.compile_train_step(), count(), 0.0
        lengths = loop.execution_lengths

        # Keras's own `steps_per_execution` would run past the end of an epoch.
        @tf.function(autograph=False)
        def run_steps(batches: Iterator[Any], step_count: tf.Tensor) -> None:
            def run_step(index: tf.Tensor) -> list[tf.Tensor]:
                if loop.update_learning_rate:
                    loop.update_learning_rate()
                step([next(batches)])
                return [index + 1]

            tf.while_loop(lambda index: index < step_count, run_step, [0], parallel_iterations=1)

        with tf.device("CPU:0"):
            length_tensors = {length: tf.constant(length) for length in {*lengths}}

        def run_execution(batches: Iterator[Any]) -> Any:
            nonlocal log_time
            index, start_time, logs = next(indices), time.perf_counter(), {}
            length = lengths[index % len(lengths)]
            with tf.profiler.experimental.Trace("train", step_num=index, _r=1):
                if loop.steps_per_execution == 1:
                    logs = step([next(batches)])
                else:
                    run_steps(batches, length_tensors[length])
                    # Keras converts the logs to floats, which waits for the device.
                    is_last = (index + 1) % len(lengths) == 0
                    if is_last or start_time - log_time > _LOG_INTERVAL_SECONDS:
                        logs, log_time = self.get_metrics_result(), start_time
            self.input_wait_seconds = loop.timer.measure_wait(length, start_time)
            return logs

        self.train_function = run_execution
