"""The loss and the metrics of a run: the task's defaults, or those that the user passed."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from finetune.tasks import Task
from finetune.training.conventions import OutputSpace
from finetune.training.losses import adapt_loss
from finetune.training.metrics import adapt_metrics
from finetune.training.options import KerasOptions

_BATCH_SIZE = 1024


class KerasObjective:
    """Functions of the label matrix and the logits. An unsuitable one is rejected at once."""

    def __init__(self, task: Task, options: KerasOptions, is_distributed: bool = False) -> None:
        self.space, self._identifiers = OutputSpace(task), options.metrics
        self._is_distributed = is_distributed
        self.custom_loss = adapt_loss(options.loss, self.space) if options.loss else None
        self._val_metrics = adapt_metrics(options.metrics, self.space, is_distributed)

    @property
    def has_custom_functions(self) -> bool:
        return bool(self.custom_loss or self._val_metrics)

    def create_loss(self, label_smoothing: float) -> keras.Loss:
        return self.custom_loss or self.space.task.create_loss(label_smoothing)

    def create_metrics(self) -> list[Any]:
        """Return the metrics for `compile`, in the current distribution scope."""
        custom = adapt_metrics(self._identifiers, self.space, self._is_distributed)
        names = {metric.name for metric in custom}
        return [
            *(name for name in self.space.task.get_keras_metrics() if name not in names),
            *custom,
        ]

    def evaluate(self, targets: Any, logits: Any) -> dict[str, Any]:
        """Return the values of the user's loss and metrics, each named `val_NAME`."""
        if not self.has_custom_functions:
            return {}
        losses, sizes = [], []
        for metric in self._val_metrics:
            metric.reset_state()
        for start in range(0, len(targets), _BATCH_SIZE):
            batch = [tf.cast(x[start : start + _BATCH_SIZE], tf.float32) for x in (targets, logits)]
            for metric in self._val_metrics:
                metric.update_state(*batch)
            if self.custom_loss:
                losses.append(np.mean(self.custom_loss(*batch)))
                sizes.append(len(batch[0]))
        values = {"loss": np.average(losses, weights=sizes)} if losses else {}
        for metric in self._val_metrics:
            result = metric.result()
            values |= result if isinstance(result, dict) else {metric.name: result}
        return {f"val_{name}": convert_log_value(value) for name, value in values.items()}


def convert_log_value(value: Any) -> float | list[Any]:
    """Return a float, or a list for a metric with one value for each class or threshold."""
    array = np.asarray(value, float)
    return array.item() if array.size == 1 else array.tolist()
