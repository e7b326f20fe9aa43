"""Multiclass classification: exactly one class for each image. Labels are class indices (n,)."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, NotRequired, Self, TypedDict

import numpy as np

from finetune._internal.layer_spec import LayerSpec
from finetune.data.index import Index, sort_naturally
from finetune.data.targets import ClassLabel, Target
from finetune.errors import FinetuneError, format_list
from finetune.tasks import parsing
from finetune.tasks.base import Calibration, Groups, Task, take_columns
from finetune.tasks.explanation import Explainer
from finetune.tasks.metrics import BaseMetrics, ClassMetrics, compute_class_metrics
from finetune.tasks.multiclass.diagnostics import MulticlassDiagnostics
from finetune.tasks.multiclass.transfer import SharedClasses
from finetune.tasks.parsing import map_labels, normalize_name
from finetune.tasks.threshold import MIN_PROBABILITY, Threshold, compute_log

if TYPE_CHECKING:
    import keras

_MIN_CLASSES_FOR_TOP_5 = 10
_CALIBRATION_BINS = 10
_MAX_CALIBRATION_VALUES = 4_000_000


class Prediction(NamedTuple):
    """`top` holds the most probable classes with their probabilities."""

    path: str
    label: str | None
    confidence: float | None
    top: list[tuple[str, float]]
    error: str | None = None
    unfamiliar: bool | None = None

    def to_row(self) -> list[object]:
        return [cell for pair in self.top for cell in pair]


class Confusion(TypedDict):
    label: str
    predicted: str
    photos: int


class MulticlassMetrics(BaseMetrics):
    accuracy: float
    balanced_accuracy: float
    calibration_error: float
    left_out: list[str]  # the classes without images
    per_class: dict[str, ClassMetrics]
    confusions: list[Confusion]  # the most frequent first
    top5_accuracy: NotRequired[float]


class MulticlassExplainer(Explainer):
    def compute_logit_weights(self, logits: np.ndarray, output_index: int | None) -> np.ndarray:
        """Subtract the mean logit, since raising all logits equally changes no probability."""
        return super().compute_logit_weights(logits, output_index) - np.float32(1 / logits.shape[1])


class ClassThreshold(Threshold):
    """A threshold between one class and the most probable other class."""

    def find_positives(self, labels: np.ndarray) -> np.ndarray:
        return (labels == self.output_index) != self.is_inverted

    def compute_margins(self, outputs: np.ndarray) -> np.ndarray:
        is_other = np.arange(outputs.shape[1]) != self.output_index
        best_other = outputs.max(1, where=is_other, initial=0)
        margins = compute_log(outputs[:, self.output_index]) - compute_log(best_other)
        return -margins if self.is_inverted else margins

    def shift_outputs(self, outputs: np.ndarray, shift: float) -> np.ndarray:
        shifted = outputs.clip(MIN_PROBABILITY)
        shifted[:, self.output_index] *= np.float32(np.exp(shift))
        shifted /= shifted.sum(1, keepdims=True)
        return shifted


@dataclass(frozen=True)
class Multiclass(Task):
    name = "multiclass"
    shared_outputs_class = SharedClasses
    metric_names = ("accuracy", "balanced_accuracy")
    columns = ("label", "confidence")
    initial_logit_scale = 0.05
    loss_tracks_error = True

    @classmethod
    def from_index(cls, index: Index) -> tuple[Self, Index]:
        index = _merge_spellings(index)
        classes = {s.label for s in index.samples if s.label and s.split in (None, "train")}
        if not classes:
            raise FinetuneError(f"{index.origin} has no labelled training images.")
        for sample in index.samples:
            if sample.label and sample.label not in classes:
                raise FinetuneError(
                    f'the {sample.split} split has the class "{sample.label}", which the train '
                    f"split lacks.\nAdd training images of it, or remove those like {sample.name}."
                )
        if len(classes) < 2:
            raise FinetuneError(
                f'{index.origin} has only one class, "{min(classes)}". A classifier needs two.\n'
                "Set data.path to the directory that holds one subdirectory for each class. "
                "To flag the images that are unlike these, set task=anomaly."
            )
        ordered = dict.fromkeys(name for name in index.classes or () if name in classes)
        return cls((*ordered, *sort_naturally(classes - ordered.keys()))), index

    def describe(self) -> str:
        return f"{len(self.classes)} classes ({format_list(self.classes)})"

    def normalize_labels(self, index: Index) -> Index:
        labels = {sample.label for sample in index.samples if sample.label}
        names = parsing.match_spellings(index, "classes", labels, self.classes)
        return map_labels(index, lambda sample: names.get(sample.label or ""))

    def parse_target(self, label: str) -> ClassLabel:
        return ClassLabel(label)

    @cached_property
    def _class_indices(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.classes)}

    def encode_targets(self, targets: Sequence[Target]) -> np.ndarray:
        return np.array([self._class_indices[str(target)] for target in targets], np.int32)

    def build_label_matrix(self, labels: np.ndarray) -> np.ndarray:
        return (labels[:, None] == np.arange(len(self.classes))).astype(np.float32)

    def get_strata(self, targets: Sequence[Target]) -> list[str]:
        return [str(target) for target in targets]

    def count_labels(self, labels: np.ndarray) -> dict[str, int]:
        counts = np.bincount(labels, minlength=len(self.classes))
        return dict(zip(self.classes, counts.tolist(), strict=True))

    def check_trainable(self, targets: Sequence[Target], skip_reason: str) -> None:
        if empty := sort_naturally({*self.classes} - {*map(str, targets)}):
            raise FinetuneError(f"no image of {format_list(empty)} can be read.\n{skip_reason}")

    def compute_sample_weights(self, labels: np.ndarray) -> np.ndarray:
        counts = np.bincount(labels)
        return (len(labels) / np.count_nonzero(counts) / counts[labels]).astype(np.float32)

    def compute_gradients(self, scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Use the calibrated log loss, which follows accuracy more closely than squared error."""
        scale = _fit_inverse_temperature(scores, labels, np.ones(len(labels), np.float32))
        outputs = self.apply_activation(scale * scores)
        loss = -np.log(outputs[np.arange(len(labels)), labels]).sum()
        return scale * (outputs - self.build_label_matrix(labels)) / (loss + 1)

    def calibrate(
        self, scores: np.ndarray, labels: np.ndarray, balanced: bool, groups: Groups = None
    ) -> Calibration:
        """Fit a temperature and, if `balanced`, a shift for each class."""
        step = -(-scores.size // _MAX_CALIBRATION_VALUES)
        scores, labels = scores[::step].astype(np.float32), labels[::step]
        shift = np.zeros(len(self.classes), np.float32)
        if not balanced:
            scale = _fit_inverse_temperature(scores, labels, np.ones(len(labels), np.float32))
            return Calibration(self, scale, shift)
        # Sharpening scores that favor the majority class would only harm, so center them first.
        weights = self.compute_sample_weights(labels)
        shift -= weights @ scores / weights.sum()
        scale = _fit_inverse_temperature(scores + shift, labels, weights)
        expected = np.bincount(labels, weights, len(shift))
        for _ in range(20):
            predicted = weights @ self.apply_activation(scale * (scores + shift))
            shift += np.where(expected > 0, np.log((expected + 1) / (predicted + 1)), 0) / scale
        scale = _fit_inverse_temperature(scores + shift, labels, weights)
        return Calibration(self, scale, scale * shift)

    def apply_activation(self, logits: np.ndarray) -> np.ndarray:
        powers = np.exp((logits - logits.max(-1, keepdims=True)).clip(-60))  # subnormals are slow
        return powers / powers.sum(-1, keepdims=True)

    def describe_activation(self) -> list[LayerSpec]:
        return [LayerSpec("Softmax", {"name": self.output_name})]

    def create_loss(self, label_smoothing: float) -> keras.Loss:
        from keras import losses

        return losses.CategoricalCrossentropy(from_logits=True, label_smoothing=label_smoothing)

    def get_keras_metrics(self) -> list[str]:
        return ["accuracy"]

    def decode_outputs(self, outputs: np.ndarray) -> np.ndarray:
        return outputs.argmax(1)

    def compute_margins(self, logits: np.ndarray) -> np.ndarray:
        second, first = np.partition(logits, -2, axis=1)[:, -2:].T
        return first - second

    def compute_metrics(self, outputs: np.ndarray, labels: np.ndarray) -> MulticlassMetrics:
        predicted, rows, names = self.decode_outputs(outputs), np.arange(len(labels)), self.classes
        is_correct, label_confidence = predicted == labels, outputs[rows, labels]
        true_positives, predicted_positives, support = (
            np.bincount(x, minlength=len(names)) for x in (labels[is_correct], predicted, labels)
        )
        confidence = outputs[rows, predicted].astype(float)
        bins = (confidence * _CALIBRATION_BINS).astype(int).clip(0, _CALIBRATION_BINS - 1)
        calibration_gaps = np.bincount(bins, is_correct - confidence)
        mistakes = zip(labels[~is_correct].tolist(), predicted[~is_correct].tolist(), strict=True)
        metrics = MulticlassMetrics(
            accuracy=float(is_correct.mean()),
            balanced_accuracy=float((true_positives / support.clip(1))[support > 0].mean()),
            loss=float(-np.log(label_confidence.astype(float).clip(1e-12)).mean()),
            calibration_error=float(np.abs(calibration_gaps).sum() / len(labels)),
            photos=len(labels),
            left_out=[name for name, count in zip(names, support, strict=True) if not count],
            per_class=compute_class_metrics(names, true_positives, predicted_positives, support),
            confusions=[
                Confusion(label=names[label], predicted=names[other], photos=count)
                for (label, other), count in Counter(sorted(mistakes)).most_common()
            ],
        )
        if len(names) >= _MIN_CLASSES_FOR_TOP_5:
            ranks = (outputs > label_confidence[:, None]).sum(1)
            metrics["top5_accuracy"] = float((ranks < 5).mean())
        return metrics

    def compute_errors(self, outputs: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return 1 - outputs[np.arange(len(labels)), labels].astype(float)

    def find_collapsed_prediction(self, predicted: np.ndarray, labels: np.ndarray) -> str | None:
        is_collapsed = len(labels) >= 10 and np.ptp(labels) and not np.ptp(predicted)
        return self.classes[predicted[0]] if is_collapsed else None

    def create_prediction(self, path: str, output: np.ndarray | str, top_k: int = 1) -> Prediction:
        if isinstance(output, str):
            return Prediction(path, None, None, [], output)
        order = np.argsort(-output, kind="stable")[:top_k] if top_k > 1 else [output.argmax()]
        top = [(self.classes[i], round(float(output[i]), 6)) for i in order]
        return Prediction(path, *top[0], top)

    def get_columns(self, top_k: int = 1) -> list[str]:
        suffixes = ["", *(f"_{rank}" for rank in range(2, min(top_k, len(self.classes)) + 1))]
        return [name + suffix for suffix in suffixes for name in self.columns]

    def get_scored_columns(self) -> list[str]:
        return [*super().get_scored_columns(), "label_confidence"]

    def format_scored_prediction(self, output: np.ndarray, label: np.ndarray) -> list[object]:
        return [*super().format_scored_prediction(output, label), round(float(output[label]), 6)]

    @property
    def diagnostics(self) -> MulticlassDiagnostics:
        return MulticlassDiagnostics(self)

    @property
    def explainer(self) -> MulticlassExplainer:
        return MulticlassExplainer(self.classes)

    def create_threshold(self, label: str, is_inverted: bool) -> ClassThreshold:
        return ClassThreshold(parsing.find_output_index(self.classes, label), is_inverted)

    def select_outputs(
        self, outputs: np.ndarray, names: Mapping[str, str]
    ) -> tuple[Self, np.ndarray]:
        """Keep the other classes, after those in `names`, since predicting one is an error."""
        order = [*names, *(name for name in self.classes if name not in names)]
        task = replace(self, classes=tuple(names.get(name, name) for name in order))
        return task, take_columns(outputs, np.array([self._class_indices[name] for name in order]))

    def rename_target(self, target: Target, names: Mapping[str, str]) -> ClassLabel | None:
        return ClassLabel(name) if (name := names.get(str(target))) else None


def _merge_spellings(index: Index) -> Index:
    """Merge the spellings of free-text labels. Sibling directories differ on purpose, and stay."""
    labeled = [sample for sample in index.samples if sample.label]
    canonical = parsing.find_canonical_spellings(str(sample.label) for sample in labeled)
    if not index.free_text:
        classes = {str(sample.label) for sample in labeled if sample.split in (None, "train")}
        known = {normalize_name(name): name for name in sorted(classes)}
        canonical = {c: c if c in classes else known.get(normalize_name(c), c) for c in canonical}
    merged = [
        f'"{old}" as "{new}"' for old, new in canonical.items() if old.isalpha() and old != new
    ]
    notes = [*index.notes, f"read {format_list(merged, 4)}."] if merged else index.notes
    return replace(map_labels(index, lambda sample: canonical.get(sample.label or "")), notes=notes)


def _fit_inverse_temperature(scores: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> float:
    """Return the s that maximizes the weighted likelihood of softmax(s * scores), by bisection.

    Label smoothing by 1 / (n + 2) keeps s finite where a small set has no error.
    """
    gaps = scores - scores.max(1, keepdims=True)
    smoothing, label_gaps = 1 / (len(labels) + 2), gaps[np.arange(len(labels)), labels]
    observed = weights @ ((1 - smoothing) * label_gaps + smoothing * gaps.mean(1))
    low, high = np.log([0.02, 2000])
    for _ in range(16):
        middle = (low + high) / 2
        powers = np.exp((gaps * np.float32(np.exp(middle))).clip(-60))
        expected = weights @ ((powers * gaps).sum(1) / powers.sum(1))
        low, high = (middle, high) if expected < observed else (low, middle)
    return float(np.exp((low + high) / 2))
