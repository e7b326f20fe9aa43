"""The validation images, and the metrics by which epochs and stages are selected."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import TYPE_CHECKING, Any

import numpy as np

from finetune._internal.console import log
from finetune.config.schema import Stage
from finetune.data.dataset import Dataset
from finetune.data.index import Sample, get_targets
from finetune.errors import FinetuneError
from finetune.heads.ridge import iterate_chunks
from finetune.tasks.base import Calibration, Task
from finetune.training.linear_probe import FittedModel
from finetune.training.profiling import Profiler

if TYPE_CHECKING:
    from finetune.training.callbacks import Logs
    from finetune.training.checkpoint import TrainingState
    from finetune.training.objective import KerasObjective


@dataclass(frozen=True)
class Validator:
    """Validates each epoch, and records it in the checkpoint, the terminal and TensorBoard."""

    task: Task
    samples: Sequence[Sample]
    is_balanced: bool
    state: TrainingState
    profiler: Profiler
    objective: KerasObjective

    def record_epoch(self, stage: Stage, logs: Logs, logits: np.ndarray) -> Logs:
        """Add `logs` and the metrics of the samples' `logits` to the history, and return those."""
        if not np.isfinite(logits).all():
            raise FinetuneError(
                "the model's outputs became NaN.\nTry a lower train.lr, or precision=float32."
            )
        labels = self.task.encode_targets(get_targets(self.samples))
        # The loss is calibrated, so that stages with sharp and soft outputs compare fairly.
        calibration = self.task.calibrate(logits, labels, self.is_balanced)
        metrics = calibration.task.compute_metrics(apply_calibration(calibration, logits), labels)
        metrics = select_history_metrics(self.task, metrics)
        if stage.solve:  # a probe's scores are logits only after calibration
            logits = logits * calibration.scale + calibration.shift
        custom = self.objective.evaluate(self.task.build_label_matrix(labels), logits)
        if "val_loss" in custom:
            metrics["val_calibrated_loss"] = metrics.pop("val_loss")
        metrics |= {name: value for name, value in custom.items() if name not in metrics}

        self.state.record_epoch({"stage": stage.name, **logs, **metrics})
        title = stage.name if stage.solve else f"{stage.name} {logs['epoch']}/{stage.epochs}"
        printed = {name: logs[name] for name in logs.keys() & {"loss"}} | select_scalars(metrics)
        values = (f"{name.replace('_', ' ')} {value:.3f}" for name, value in printed.items())
        log.info(f"{title}: {', '.join(values)}")
        self.profiler.write_scalars(
            select_scalars(logs | metrics), len(self.state.progress.history)
        )
        return metrics


def select_scalars(row: Logs) -> dict[str, float]:
    """Return the metrics of a history row that are one number."""
    return {k: v for k, v in row.items() if k != "epoch" and not isinstance(v, list)}


def select_history_metrics(task: Task, metrics: Mapping[str, Any]) -> dict[str, float]:
    return {f"val_{name}": metrics[name] for name in (task.metric_names[0], "loss")}


def apply_calibration(calibration: Calibration, logits: np.ndarray) -> np.ndarray:
    """Return the calibrated outputs, in the dtype of `logits` and without a float32 copy of all."""
    task, scale, shift = calibration
    outputs = np.empty_like(logits)
    for rows in iterate_chunks(np.arange(len(logits))):
        outputs[rows] = task.apply_activation(logits[rows].astype(np.float32) * scale + shift)
    return outputs


def find_overlap(
    dataset: Dataset, samples: Sequence[Sample], out_of_fold: bool = False
) -> np.ndarray:
    """Mark the held-out samples that duplicate a training image or share a group with one.

    With `out_of_fold`, the validation images are training images too.
    """
    partners = map(dataset.overlap.get, samples)
    return np.array([bool(p and (out_of_fold or p.split == "train")) for p in partners], bool)


def select_validation(dataset: Dataset) -> list[Sample]:
    """Return the validation samples that may select an epoch and calibrate the model."""
    samples = dataset.select_scorable(dataset.val)
    if not (selected := [*compress(samples, ~find_overlap(dataset, samples))]):
        raise FinetuneError(
            f"each of the {len(samples):,} validation images of {dataset.index.origin} duplicates "
            "a training image or shares a group with one, so none can validate the model.\n"
            "Remove the validation split, so that one is made of whole groups, or for labels set "
            "recipe=probe, which is validated out of fold. If the model is only for these "
            "groups, set data.group=none."
        )
    return selected


def compute_held_out_logits(model: FittedModel, samples: Sequence[Sample]) -> np.ndarray:
    """Return the logits of `samples`: out of fold if the head was fitted on them."""
    rows = {sample: row for row, sample in enumerate(model.training_samples)}
    if model.head_fit and samples[0] in rows:
        return model.head_fit.scores[[rows[sample] for sample in samples]]
    return model.features.compute_logits(model.network, samples)


def get_groups(
    dataset: Dataset, samples: Sequence[Sample], probe: FittedModel | None
) -> np.ndarray:
    """Return each sample's group. If `probe` cross-validated them all, a sequence is one group."""
    if probe and probe.head_fit:
        # The offset keeps these apart from the groups of the other splits.
        offset_groups = probe.head_fit.groups + len(dataset.groups)
        groups = dict(zip(probe.training_samples, offset_groups, strict=True))
        if all(sample in groups for sample in samples):
            return np.array([groups[sample] for sample in samples], int)
    return np.array([dataset.groups.get(sample, -1) for sample in samples], int)
