"""The Keras callbacks of a fine-tuning stage. All that must survive a resume is in its state."""

import math
import time
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from finetune._internal.console import create_progress_bar
from finetune.config.schema import Stage
from finetune.errors import FinetuneError
from finetune.training.checkpoint import TrainingState
from finetune.training.profiling import Profiler

PLATEAU_FACTOR = 0.3
type Logs = dict[str, Any]


def compute_lr_factor(
    stage: Stage, step: float, step_count: int, reduction_count: int = 0
) -> float:
    """Linear warm-up, followed by cosine decay, reduction on a plateau, or a constant rate."""
    is_cosine = stage.schedule == "cosine"
    # A stage that stops early may be configured with many more epochs than it will use.
    warmup = stage.warmup * (step_count if is_cosine else min(step_count, 500))
    if step + 1 < warmup:
        return (step + 1) / warmup
    if is_cosine:
        return 0.5 + 0.5 * math.cos(math.pi * max(0, step - warmup) / max(1, step_count - warmup))
    return PLATEAU_FACTOR**reduction_count


class LearningRateScheduler(keras.callbacks.Callback):
    """With `is_shared`, the schedule ends as soon as another callback sets the learning rate."""

    def __init__(
        self, stage: Stage, steps_per_epoch: int, state: TrainingState, is_shared: bool = False
    ) -> None:
        super().__init__()
        self.stage, self.steps_per_epoch, self.state = stage, steps_per_epoch, state
        self.is_shared = is_shared

    def on_train_begin(self, logs: Logs | None = None) -> None:
        self.assigned_lr = np.float32(self.model.optimizer.learning_rate.numpy())

    def detect_external_lr(self, *_: Any) -> bool:
        """Return whether another callback has set the learning rate in this stage."""
        progress = self.state.progress
        if self.is_shared and not progress.has_external_lr:
            current_lr = self.model.optimizer.learning_rate.numpy()
            progress.has_external_lr = bool(current_lr != self.assigned_lr)
        return progress.has_external_lr

    def compute_factor(self, step: int) -> float:
        step_count = self.stage.epochs * self.steps_per_epoch
        return compute_lr_factor(self.stage, step, step_count, self.state.progress.cuts)

    def on_train_batch_begin(self, batch: int, logs: Logs | None = None) -> None:
        if self.detect_external_lr():
            return
        step = self.state.progress.epoch * self.steps_per_epoch + batch // self.stage.accumulate
        may_be_reduced = batch == 0 and self.stage.schedule == "plateau"
        if may_be_reduced or not step or self.compute_factor(step) != self.compute_factor(step - 1):
            self.assigned_lr = np.float32(self.stage.lr * self.compute_factor(step))
            self.model.optimizer.learning_rate = self.assigned_lr


class DeviceLearningRateScheduler(LearningRateScheduler):
    """Copies an epoch's learning rates to the device, where each step assigns its own."""

    def on_train_begin(self, logs: Logs | None = None) -> None:
        super().on_train_begin(logs)
        self._rates = tf.Variable(tf.zeros(self.steps_per_epoch * self.stage.accumulate))
        self._position = tf.Variable(0, dtype=tf.int64)

    def on_train_batch_begin(self, batch: int, logs: Logs | None = None) -> None:
        if batch:  # `on_epoch_begin` would run before that of the user's callbacks
            return
        start = self.state.progress.epoch * self.steps_per_epoch
        steps = range(start, start + self.steps_per_epoch)
        rates = np.array([self.stage.lr * self.compute_factor(step) for step in steps], np.float32)
        if self.detect_external_lr():
            rates[:] = self.model.optimizer.learning_rate.numpy()
        self.assigned_lr = rates[-1]
        self._rates.assign(rates.repeat(self.stage.accumulate))
        self._position.assign(0)

    def update_learning_rate(self) -> None:
        self.model.optimizer.learning_rate.assign(tf.gather(self._rates, self._position))
        self._position.assign_add(1)


class StepMonitor(keras.callbacks.Callback):
    """Shows the progress bar, times and profiles each step, and stops on a non-finite loss."""

    def __init__(self, stage: Stage, steps: range, lengths: list[int], profiler: Profiler) -> None:
        """`lengths` has the number of micro-batches in each execution of an epoch."""
        super().__init__()
        self.stage = stage
        self.image_counts = [length * stage.batch_size // stage.accumulate for length in lengths]
        self.bar = create_progress_bar(
            stage.name, steps.stop * stage.batch_size, initial_count=steps.start * stage.batch_size
        )
        self.timer = profiler.get_timer(stage.name, len(steps) * stage.accumulate)

    def on_train_batch_begin(self, batch: int, logs: Logs | None = None) -> None:
        self.timer.begin_step()

    def on_train_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        if logs:  # the loss is the epoch's mean so far, so a non-finite one is never missed
            self._report_loss(float(np.mean(logs["loss"])))
        self.timer.end_step(self.image_counts[batch], self.model.input_wait_seconds)
        self.bar.update(self.image_counts[batch])

    def _report_loss(self, loss: float) -> None:
        if not math.isfinite(loss):
            raise FinetuneError(
                f"the loss became {loss} in the {self.stage.name} stage, so training stopped.\n"
                f"Try a lower learning rate, such as train.lr={min(self.stage.lr / 10, 1e-3):.0e}, "
                "or precision=float32."
            )
        self.bar.set_postfix_str(f"loss {loss:.3f}", refresh=False)

    def close(self) -> None:
        self.bar.close()
        self.timer.stop_trace()


class EarlyStoppingCheckpoint(keras.callbacks.Callback):
    """Applies both patience settings and the time limit, and saves the state. It runs last."""

    def __init__(self, stage: Stage, state: TrainingState, deadline: float) -> None:
        super().__init__()
        self.stage, self.state, self.deadline = stage, state, deadline

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        self.start_time = time.perf_counter()

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        stage, progress, stale = self.stage, self.state.progress, self.state.progress.stale
        progress.epoch = epoch + 1
        if stage.schedule == "plateau" and stale and not stale % stage.plateau_patience:
            progress.cuts += 1
        is_late = 2 * time.perf_counter() - self.start_time > self.deadline  # after another epoch
        if progress.epoch == stage.epochs or stale >= (stage.patience or math.inf) or is_late:
            self.model.stop_training = True
        if not self.model.stop_training:
            self.state.save(self.model.optimizer)
