"""The checkpoint, one atomic file: weights, best weights, optimizer and early-stopping counters."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from finetune._internal.files import write_atomically
from finetune.errors import FinetuneError
from finetune.tasks.intervals import is_clearly_worse

_MIN_GROUPS_TO_SELECT_BY_LOSS = 100  # with fewer validation groups, the lowest loss is mostly noise
_DIVERGENCE_MARGIN = 0.5  # of validation loss, beyond twice the lowest


@dataclass
class Progress:
    """The field names are keys of the checkpoint file."""

    stage: int = 0
    epoch: int = 0  # the number of finished epochs in this stage
    history: list[dict[str, Any]] = field(default_factory=list)
    best: int = 0  # the index in `history` of the best checkpoint
    stale: int = 0  # the epochs of this stage since its validation loss last fell
    cuts: int = 0  # the number of learning rate reductions on a plateau
    has_external_lr: bool = False  # a user's callback has set the learning rate in this stage
    flips_change_labels: bool = False  # so horizontal flips are disabled in all stages


class TrainingState:
    """Tracks the best weights of the whole run, and saves them to `path` unless that is None.

    With enough validation groups or `select_by_loss`, the best epoch has the lowest validation
    loss. Otherwise it is the last one whose `metric_name` is not clearly worse than the highest.

    A linear probe is compared with other probes by that rule, and replaces a fine-tuned epoch
    unless it is clearly worse. Ridge regression has a higher loss than a softmax head of the same
    accuracy, and it has learned from the validation images too. It also replaces a probe with a
    lower metric, since a few confident errors decide the loss on a small validation split.
    """

    def __init__(
        self,
        path: Path | None,
        weights: Sequence[keras.Variable],
        val_group_count: float,
        metric_name: str,
        select_by_loss: bool = False,
    ) -> None:
        self.progress, self.metric_name = Progress(), metric_name
        self._select_by_loss = select_by_loss or val_group_count >= _MIN_GROUPS_TO_SELECT_BY_LOSS
        self._path, self._weights, self._val_group_count = path, weights, val_group_count
        self._best: list[np.ndarray] = []
        self._optimizer: list[np.ndarray] = []

    @property
    def chosen_by_validation(self) -> bool:
        last = len(self.progress.history) - 1
        return last > 0 and (self._select_by_loss or self.progress.best < last)

    @property
    def is_best_fine_tuned(self) -> bool:
        history = self.progress.history
        return bool(history) and not _is_probe(history[self.progress.best])

    @property
    def has_diverged(self) -> bool:
        """A few images cannot show a significant drop in the last metric, but their loss can."""
        if not (history := self.progress.history):
            return False
        metrics, losses = [row[self.metric_name] for row in history], [*map(_get_loss, history)]
        return metrics[-1] < max(metrics) and losses[-1] > 2 * min(losses) + _DIVERGENCE_MARGIN

    def record_epoch(self, row: dict[str, Any]) -> None:
        progress, history, loss = self.progress, self.progress.history, _get_loss(row)
        stage_losses = [_get_loss(other) for other in history if other["stage"] == row["stage"]]
        progress.stale = 0 if loss < min(stage_losses, default=np.inf) else progress.stale + 1
        history.append(row)
        metric, highest = row[self.metric_name], max(r[self.metric_name] for r in history)
        is_worse = is_clearly_worse(metric, highest, self._val_group_count)
        is_best = not (is_worse or self.has_diverged)
        if self._select_by_loss and _is_probe(row) and not _is_probe(history[progress.best]):
            is_best &= loss <= min(map(_get_loss, filter(_is_probe, history)))
        elif self._select_by_loss:
            best = history[progress.best]
            is_better_probe = is_best and _is_probe(row) and metric > best[self.metric_name]
            is_best = loss <= _get_loss(best) or is_better_probe
        if is_best:
            progress.best, self._best = len(history) - 1, _read_values(self._weights)

    def select_epoch(self, stage_name: str, epoch: int) -> None:
        """Make the current weights, which are those of `epoch`, the best checkpoint."""
        rows = enumerate(self.progress.history)
        self.progress.best = max(
            n for n, r in rows if (r["stage"], r["epoch"]) == (stage_name, epoch)
        )
        self._best = _read_values(self._weights)

    def restore_best(self) -> None:
        _assign_values(self._weights, self._best)

    def restore_optimizer(self, optimizer: keras.Optimizer) -> None:
        if self._optimizer:
            _assign_values(optimizer.variables, self._optimizer)
        self._optimizer = []

    def finish_stage(self) -> None:
        progress, self._optimizer = self.progress, []
        self.progress = replace(
            progress, stage=progress.stage + 1, epoch=0, stale=0, cuts=0, has_external_lr=False
        )
        self.save()

    def save(self, optimizer: keras.Optimizer | None = None) -> None:
        if self._path is None:
            return
        is_best = self.progress.best == len(self.progress.history) - 1
        groups = {
            "weights": _read_values(self._weights),
            "best": [] if is_best else self._best,
            "optimizer": _read_values(optimizer.variables) if optimizer else [],
        }
        tensors = {f"{key}/{n:05}": v for key in groups for n, v in enumerate(groups[key])}
        with write_atomically(self._path) as temporary_path:
            save_file(tensors, temporary_path, {"progress": json.dumps(asdict(self.progress))})

    def load(self, path: Path) -> None:
        try:
            with safe_open(path, "np", backend="pread") as file:
                self.progress = Progress(**json.loads(file.metadata()["progress"]))
                weights, best, self._optimizer = (
                    [file.get_tensor(key) for key in sorted(file.keys()) if key.startswith(name)]
                    for name in ("weights", "best", "optimizer")
                )
            _assign_values(self._weights, weights)
        except (SafetensorError, ValueError) as error:
            raise FinetuneError(f"{path} is damaged. Delete it to train from the start.") from error
        self._best = best or weights


def _is_probe(row: dict[str, Any]) -> bool:
    return "loss" not in row


def _get_loss(row: dict[str, Any]) -> float:
    """Return the calibrated validation loss. With a custom loss, `val_loss` is that loss."""
    return float(row.get("val_calibrated_loss", row["val_loss"]))


def _read_values(variables: Sequence[keras.Variable]) -> list[np.ndarray]:
    """TensorFlow copies a variable's memory only when it next changes, so frozen ones are free."""
    return [np.asarray(tf.convert_to_tensor(variable)) for variable in variables]


def _assign_values(variables: Sequence[keras.Variable], values: Sequence[np.ndarray]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)
