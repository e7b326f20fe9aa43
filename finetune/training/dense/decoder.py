"""Training a decoder with Keras `fit`: on cached maps, then with a backbone's last blocks."""

import math
import time
from contextlib import ExitStack
from typing import Any

import keras
import tensorflow as tf

from finetune._internal.console import create_progress_bar, log
from finetune.artifacts.run_directory import RunDirectory
from finetune.backbones.graph import Graph
from finetune.backbones.pyramid import PyramidBackbone, list_slices
from finetune.config.schema import Stage
from finetune.data.dataset import Dataset
from finetune.errors import FinetuneError
from finetune.heads.decoder import CELL_SIZE, DecoderHead, build_decoder, measure_scales
from finetune.runtimes.folding import FoldedGraph
from finetune.tasks.dense import DecoderTask
from finetune.training.callbacks import compute_lr_factor
from finetune.training.checkpoint import TrainingState
from finetune.training.dense.batches import BatchSource, cache_views, open_validation
from finetune.training.dense.features import DenseFeatures
from finetune.training.optimizers import create_optimizer
from finetune.training.options import KerasOptions

_SCALE_CELLS = 8000  # on which the channels' deviations are measured


class _TrainableModel(keras.Model):
    """Maps cached features to logits. With a `backbone`, it recomputes that one's last map."""

    def __init__(self, decoder: keras.Model, backbone: PyramidBackbone | None, dtype: str) -> None:
        super().__init__(name="trainable_decoder", autocast=False)
        self.decoder, self.tail_layers = decoder, backbone.tail.layers if backbone else []
        for layer in self.tail_layers:
            layer.trainable = not isinstance(layer, keras.layers.BatchNormalization)
        run_decoder = FoldedGraph(Graph.from_model(decoder), "float32", True, "train")
        run_tail = backbone and FoldedGraph(backbone.tail, dtype, track_weights=True)

        def compute_logits(x: tf.Tensor, training: bool) -> tf.Tensor:
            if backbone and run_tail:
                *_, source, target = list_slices(backbone.maps)
                y = run_tail(tf.reshape(x[:, source], (-1, *backbone.maps[-2].shape)), training)
                parts = x[:, : target.start], tf.reshape(y, (x.shape[0], -1)), x[:, target.stop :]
                x = tf.concat([tf.cast(part, tf.float32) for part in parts], 1)
            return run_decoder(x, training)

        self._compute_logits, self.built = (
            tf.autograph.experimental.do_not_convert(compute_logits),
            True,
        )

    def call(self, x: tf.Tensor, training: bool = False) -> tf.Tensor:
        return self._compute_logits(x, training)


class _StageControl(keras.callbacks.Callback):
    """Sets the learning rate, times each step, and saves a checkpoint after each epoch."""

    def __init__(
        self, stage: Stage, source: BatchSource, state: TrainingState, features: DenseFeatures
    ) -> None:
        super().__init__()
        self._stage, self._source, self._state = stage, source, state
        self._profiler, self._steps = features.store.profiler, source.count_steps(stage)
        self._timer = self._profiler.get_timer(stage.name, self._steps * stage.epochs)
        self._deadline = self._profiler.start_time + (features.plan.seconds_for_fitting or math.inf)
        self._contexts, self._trace, self._last_rate = ExitStack(), ExitStack(), math.nan
        self.follows_schedule = True

    def on_train_begin(self, logs: Any = None) -> None:
        images, done = self._steps * self._stage.batch_size, self._state.progress.epoch
        bar = create_progress_bar(self._stage.name, images * self._stage.epochs, images * done)
        self._bar = self._contexts.enter_context(bar)
        self._last_rate = float(self.model.optimizer.learning_rate)
        self._start_time = time.perf_counter()

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        progress, optimizer = self._state.progress, self.model.optimizer
        progress.has_external_lr |= float(optimizer.learning_rate) != self._last_rate
        if self.follows_schedule and not progress.has_external_lr:
            stage, step = self._stage, progress.epoch * self._steps + batch
            step_count = stage.epochs * self._steps
            # A stage that is late for time_limit still ends at a low learning rate.
            elapsed, available = (
                t - self._start_time for t in (time.perf_counter(), self._deadline)
            )
            position = max(step, step_count * min(elapsed / available, 1) if available > 0 else 0)
            optimizer.learning_rate = stage.lr * compute_lr_factor(stage, position, step_count)
            self._last_rate = float(optimizer.learning_rate)
        self._timer.begin_step()
        self._trace.enter_context(self._timer.trace_step())

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._trace.close()
        wait_seconds = max(0, self._source.ready_times.popleft() - self._timer.step_start_time)
        self._timer.end_step(self._stage.batch_size, wait_seconds)
        self._bar.update(self._stage.batch_size)
        is_trained = self._state.progress.history or batch + 1 == self._steps  # for one epoch
        if is_trained and time.perf_counter() > self._deadline:
            log.info(f"time_limit ends the {self._stage.name} stage early.")
            self.model.stop_training = True

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if not math.isfinite(logs["loss"]):
            raise FinetuneError(
                f"the loss became {logs['loss']} in epoch {epoch + 1} of the {self._stage.name} "
                f"stage.\nSet a train.lr under {self._stage.lr:g}."
            )
        losses = {key: float(value) for key, value in logs.items() if key.endswith("loss")}
        progress = self._state.progress
        progress.history.append({"stage": self._stage.name, "epoch": epoch + 1, **losses})
        progress.epoch, progress.best = epoch + 1, len(progress.history) - 1
        self._profiler.write_scalars(losses, len(progress.history))
        self._state.save(self.model.optimizer)

    def on_train_end(self, logs: Any = None) -> None:
        self._timer.stop_trace()
        self._contexts.close()


def train_decoder(
    task: DecoderTask,
    dataset: Dataset,
    features: DenseFeatures,
    directory: RunDirectory,
    options: KerasOptions,
) -> tuple[DecoderHead, list[dict[str, Any]]]:
    """Run or resume the plan's stages. Return the decoder, and a row of history for each epoch."""
    plan, profiler = features.plan, features.store.profiler
    source = BatchSource(cache_views(task, dataset.train, features), dataset.train, plan.seed)
    validation = open_validation(task, dataset.val, features) if options.callbacks else None
    with profiler.time_phase("start-up and photos"):
        maps = [m for index in range(len(features.branches)) for m in features.get_maps(index)]
        rows = range(min(len(dataset.train), 1 + _SCALE_CELLS // math.prod(plan.grid)))
        scales = measure_scales(source.read_batch(rows, 0)[0], maps)
        shape = plan.grid[0] * CELL_SIZE, plan.grid[1] * CELL_SIZE
        decoder = build_decoder(
            maps, scales, shape, task.stride, task.get_initial_biases(), plan.seed
        )
        backbone = features.unfreeze_first_branch() if plan.stages[1:] else None
    weights = [*decoder.weights, *(backbone.tail.weights if backbone else ())]
    state = TrainingState(directory.state if directory.writable else None, weights, 0, "loss")
    if directory.state.exists():
        state.load(directory.state)
    for index, stage in [*enumerate(plan.stages)][state.progress.stage :]:
        with profiler.time_phase(stage.name):
            model = _TrainableModel(decoder, backbone if index else None, plan.tail_precision)
            variables, is_custom = model.trainable_variables, options.optimizer is not None
            optimizer = (
                options.optimizer()
                if options.optimizer
                else create_optimizer(stage, decoder, variables)
            )
            optimizer.build(variables)
            state.restore_optimizer(optimizer)
            model.compile(optimizer, task.create_loss(0), jit_compile=False)
            control = _StageControl(stage, source, state, features)
            control.follows_schedule = not is_custom
            if state.progress.epoch < stage.epochs:
                model.fit(
                    # The backbone's last blocks need their input whole.
                    source.create_dataset(
                        stage, index, state.progress.epoch, [] if index else maps
                    ),
                    epochs=stage.epochs,
                    initial_epoch=state.progress.epoch,
                    steps_per_epoch=source.count_steps(stage),
                    validation_data=validation,
                    callbacks=[*options.callbacks, control],
                    shuffle=False,
                    verbose=0,
                )
            state.finish_stage()
    return DecoderHead(decoder), state.progress.history
