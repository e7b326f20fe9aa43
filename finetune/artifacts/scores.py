"""scores.npz: a run's outputs for the images that it was not trained on."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from finetune._internal.files import hash_file, read_csv, report_damage, write_atomically
from finetune.artifacts.run_directory import RunDirectory
from finetune.data.index import Sample, get_targets
from finetune.tasks.base import Task

# An image stores this many outputs: its label's and the highest. The rest are stored as a mean.
MAX_STORED_OUTPUTS = 100
_CHUNK_SIZE = 4096  # images


class LabelledOutputs(NamedTuple):
    """Labelled images, with a model's outputs for them."""

    samples: Sequence[Sample]
    outputs: np.ndarray
    labels: np.ndarray
    groups: np.ndarray

    def select_rows(self, mask: np.ndarray) -> LabelledOutputs:
        if mask.all():
            return self
        rows = np.flatnonzero(mask)
        samples = [self.samples[row] for row in rows.tolist()]
        return LabelledOutputs(samples, self.outputs[rows], self.labels[rows], self.groups[rows])

    def compute_metrics(self, task: Task) -> dict[str, Any]:
        if not self.samples:
            return {"photos": 0}
        return task.diagnostics.compute_metrics(self.outputs, self.labels, self.groups)


@dataclass(frozen=True)
class SplitScores:
    """The `val`, `test` or `unlabelled` images of a run."""

    samples: Sequence[Sample]
    outputs: np.ndarray
    groups: np.ndarray  # equal for the images that cross-validation leaves out together
    is_measured: np.ndarray  # whether the model was trained on other images of its class
    overlap: np.ndarray  # whether a duplicate, or an image of its group, was trained on

    def attach_labels(self, task: Task) -> LabelledOutputs:
        labels = task.encode_targets(get_targets(self.samples))
        return LabelledOutputs(self.samples, self.outputs, labels, self.groups)

    def select_held_out(self, task: Task) -> LabelledOutputs:
        """Return the images on which metrics, thresholds and the verdict are based."""
        return self.attach_labels(task).select_rows(self.is_measured & ~self.overlap)

    def compute_metrics(self, task: Task) -> dict[str, Any]:
        """Return the entry of metrics.json. If every image overlaps, it is in `with_overlap`."""
        metrics = self.select_held_out(task).compute_metrics(task)
        if (self.is_measured & self.overlap).any():
            measured = self.attach_labels(task).select_rows(self.is_measured)
            metrics["with_overlap"] = measured.compute_metrics(task)
        return metrics


def is_file_unchanged(sample: Sample) -> bool:
    """Return whether a stored sample's path is still a file with the same content."""
    with suppress(OSError, ValueError), Path(sample.name).open("rb") as file:
        return hash_file(file) == sample.digest
    return False


def write_scores(path: Path, task: Task, splits: Mapping[str, SplitScores]) -> None:
    arrays: dict[str, np.ndarray] = {}
    for split, scores in splits.items():
        rows = [
            (s.name, s.target and task.serialize_target(s.target), s.split, s.digest.hex())
            for s in scores.samples
        ]
        entries = _pack_outputs(task, scores)
        entries.update(units=scores.groups, measured=scores.is_measured, overlap=scores.overlap)
        entries["photos"] = np.frombuffer(json.dumps(rows).encode(), np.uint8)
        arrays |= {f"{split}.{name}": array for name, array in entries.items()}
    with write_atomically(path) as temporary_path:
        np.savez(temporary_path, allow_pickle=False, **arrays)


def read_scores(path: Path, task: Task) -> dict[str, SplitScores]:
    splits: dict[str, dict[str, np.ndarray]] = {}
    with report_damage(path), np.load(path) as saved:
        for key, array in saved.items():
            split, name = key.split(".")
            splits.setdefault(split, {})[name] = array
    return {split: _unpack_split(task, arrays) for split, arrays in splits.items()}


def _pack_outputs(task: Task, scores: SplitScores) -> dict[str, np.ndarray]:
    outputs, output_count = scores.outputs, scores.outputs.shape[1]
    if output_count <= MAX_STORED_OUTPUTS or task.is_dense:
        return {"outputs": outputs}
    columns = np.empty((len(outputs), MAX_STORED_OUTPUTS), np.min_scalar_type(output_count))
    for start in range(0, len(outputs), _CHUNK_SIZE):
        rows = slice(start, start + _CHUNK_SIZE)
        priorities = outputs[rows].astype(np.float32)
        if targets := get_targets(scores.samples[rows]):
            priorities += 2 * task.build_label_matrix(task.encode_targets(targets))
        columns[rows] = np.argpartition(priorities, -MAX_STORED_OUTPUTS)[:, -MAX_STORED_OUTPUTS:]
    stored = np.take_along_axis(outputs, columns, 1)
    rest = outputs.sum(1, float) - stored.sum(1, float)
    rest = rest.clip(0) / (output_count - MAX_STORED_OUTPUTS)
    return {"outputs": stored, "columns": columns, "rest": rest.astype(np.float32)}


def _create_sample(task: Task, name: str, label: str | None, split: Any, digest: str) -> Sample:
    target = None if label is None else task.parse_target(label)
    return Sample(name, name, split=split, target=target, digest=bytes.fromhex(digest))


def _unpack_split(task: Task, arrays: Mapping[str, np.ndarray]) -> SplitScores:
    samples = [_create_sample(task, *row) for row in json.loads(arrays["photos"].tobytes())]
    outputs = arrays["outputs"].astype(np.float32)
    if "columns" in arrays:
        stored, outputs = outputs, np.repeat(arrays["rest"][:, None], len(task.classes), 1)
        np.put_along_axis(outputs, arrays["columns"], stored, 1)
    return SplitScores(samples, outputs, arrays["units"], arrays["measured"], arrays["overlap"])


def read_format_1_scores(
    directory: RunDirectory, task: Task, metrics: Mapping[str, Any]
) -> dict[str, SplitScores]:
    """Read predictions.csv, which has only the outputs for the label and the predicted class."""
    digests = {row["path"]: row["digest"] for row in directory.read_split_rows()}
    overlapping = {name for name, _ in metrics.get("near_duplicates", ())}
    # A name that looks like a formula was written with an apostrophe before it.
    names = {f"'{name}": name for name in task.classes} | {name: name for name in task.classes}
    all_rows = read_csv(directory.predictions)
    splits = {}
    for split in {row["split"] for row in all_rows}:
        rows = [row for row in all_rows if row["split"] == split]
        indices, outputs = np.arange(len(rows)), np.zeros((len(rows), len(task.classes)), "f4")
        for name, value in (("label", "label_confidence"), ("predicted", "confidence")):
            labels = task.encode_targets([task.parse_target(names[row[name]]) for row in rows])
            outputs[indices, labels] = [float(row[value]) for row in rows]
        samples = [
            _create_sample(task, row["path"], names[row["label"]], split, digests[row["path"]])
            for row in rows
        ]
        overlap = np.array([sample.name in overlapping for sample in samples])
        splits[split] = SplitScores(samples, outputs, indices, np.ones_like(overlap), overlap)
    return splits
