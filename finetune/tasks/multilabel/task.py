"""Multilabel classification: any number of tags for each image. Labels are a bool (n, k)."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple, Self, cast

import numpy as np

from finetune._internal.layer_spec import LayerSpec
from finetune.data.index import Index, Sample, sort_naturally
from finetune.data.splits import find_rarest_names
from finetune.data.targets import LABEL_SEPARATOR, LabelSet, Target
from finetune.errors import FinetuneError, format_list
from finetune.tasks import parsing
from finetune.tasks.base import Calibration, Groups, Task, take_columns
from finetune.tasks.metrics import BaseMetrics, ClassMetrics, compute_class_metrics
from finetune.tasks.multilabel import threshold
from finetune.tasks.multilabel.diagnostics import MultilabelDiagnostics
from finetune.tasks.multilabel.transfer import SharedTags
from finetune.tasks.parsing import locate_label

if TYPE_CHECKING:
    import keras

# One tag among dozens changes a prediction less than one class among a few does.
_MARGIN_PER_TAG = 3


class Tags(NamedTuple):
    """The tags that reach their thresholds, the most probable first."""

    path: str
    labels: list[str]
    confidences: list[float]
    error: str | None = None
    unfamiliar: bool | None = None

    def to_row(self) -> list[object]:
        return [LABEL_SEPARATOR.join(map(str, cells)) for cells in (self.labels, self.confidences)]


class MultilabelMetrics(BaseMetrics):
    mean_average_precision: float
    f1: float
    left_out: list[str]  # the tags without images, which the two means exclude
    per_class: dict[str, ClassMetrics]


@dataclass(frozen=True)
class Multilabel(Task):
    thresholds: tuple[float, ...]  # the lowest probability at which each tag is predicted

    name = "multilabel"
    shared_outputs_class = SharedTags
    metric_names = ("mean_average_precision", "f1")
    columns = ("labels", "confidences")

    @classmethod
    def from_index(cls, index: Index) -> tuple[Self, Index]:
        sample_tags = _read_tags(index)
        pairs = [(sample, tag) for sample, tags in sample_tags.items() for tag in tags]
        canonical = parsing.find_canonical_spellings(tag for _, tag in pairs)
        classes = {canonical[tag] for sample, tag in pairs if sample.split in (None, "train")}
        if not classes:
            raise FinetuneError(f"{index.origin} has no training image with a tag.")
        for sample, tag in pairs:
            if canonical[tag] not in classes:
                raise FinetuneError(
                    f'{locate_label(index, sample)} has the tag "{tag}", which no training image '
                    "has.\nAdd training images with it, or remove it."
                )
        return cls(tuple(sort_naturally(classes)), (0.5,) * len(classes)), index

    def describe(self) -> str:
        return f"{len(self.classes)} tags ({format_list(self.classes)})"

    def normalize_labels(self, index: Index) -> Index:
        sample_tags = _read_tags(index)
        all_tags = {tag for tags in sample_tags.values() for tag in tags}
        names = parsing.match_spellings(index, "tags", all_tags, self.classes)
        labels = {
            sample: LABEL_SEPARATOR.join(sorted({names[tag] for tag in tags}))
            for sample, tags in sample_tags.items()
        }
        return parsing.map_labels(index, labels.get)

    def parse_target(self, label: str) -> LabelSet:
        return LabelSet(tuple(filter(None, label.split(LABEL_SEPARATOR))))

    def encode_targets(self, targets: Sequence[Target]) -> np.ndarray:
        indices = {name: index for index, name in enumerate(self.classes)}
        labels = np.zeros((len(targets), len(indices)), bool)
        for row, target in zip(labels, cast(Sequence[LabelSet], targets), strict=True):
            row[[indices[tag] for tag in target.names]] = True
        return labels

    def get_strata(self, targets: Sequence[Target]) -> list[str]:
        return find_rarest_names([target.names for target in cast(Sequence[LabelSet], targets)])

    def calibrate(
        self, scores: np.ndarray, labels: np.ndarray, balanced: bool, groups: Groups = None
    ) -> Calibration:
        scale, shift = threshold.fit_platt_scaling(scores, labels)
        outputs = self.apply_activation(scores * scale + shift)
        thresholds = tuple(map(threshold.select_f1_threshold, outputs.T, labels.T, strict=True))
        return Calibration(replace(self, thresholds=thresholds), scale, shift)

    def apply_activation(self, logits: np.ndarray) -> np.ndarray:
        return threshold.compute_sigmoid(logits)

    def describe_activation(self) -> list[LayerSpec]:
        return [LayerSpec("Activation", {"activation": "sigmoid", "name": self.output_name})]

    def create_loss(self, label_smoothing: float) -> keras.Loss:
        from keras import losses

        smoothing = label_smoothing / len(self.classes)  # or it would outweigh a rare tag
        return losses.BinaryCrossentropy(from_logits=True, label_smoothing=smoothing)

    def decode_outputs(self, outputs: np.ndarray) -> np.ndarray:
        return outputs >= np.array(self.thresholds, np.float32)

    def compute_margins(self, logits: np.ndarray) -> np.ndarray:
        thresholds = np.clip(self.thresholds, 1e-6, 1 - 1e-6)
        gaps = np.abs(logits - np.log(thresholds / (1 - thresholds))).min(1)
        return gaps * _MARGIN_PER_TAG * len(self.classes)

    def compute_metrics(self, outputs: np.ndarray, labels: np.ndarray) -> MultilabelMetrics:
        predicted = self.decode_outputs(outputs)
        counts = (predicted & labels).sum(0), predicted.sum(0), labels.sum(0)
        per_class = compute_class_metrics(self.classes, *counts)
        for row, output, has_tag in zip(per_class.values(), outputs.T, labels.T, strict=True):
            row["average_precision"] = _compute_average_precision(output, has_tag)
        rows = [row for row in per_class.values() if row["photos"]] or [*per_class.values()]
        likelihoods = np.where(labels, outputs, 1 - outputs).astype(float)
        return MultilabelMetrics(
            mean_average_precision=float(np.mean([row["average_precision"] for row in rows])),
            f1=float(np.mean([row["f1"] for row in rows])),
            loss=float(-np.log(likelihoods.clip(1e-7)).mean()),
            photos=len(labels),
            left_out=[name for name, row in per_class.items() if not row["photos"]],
            per_class=per_class,
        )

    def create_prediction(self, path: str, output: np.ndarray | str, top_k: int = 1) -> Tags:
        if isinstance(output, str):
            return Tags(path, [], [], output)
        indices = sorted(np.flatnonzero(self.decode_outputs(output)), key=lambda i: -output[i])
        confidences = [round(float(output[i]), 6) for i in indices]
        return Tags(path, [self.classes[i] for i in indices], confidences)

    @property
    def diagnostics(self) -> MultilabelDiagnostics:
        return MultilabelDiagnostics(self)

    def create_threshold(self, label: str, is_inverted: bool) -> threshold.TagThreshold:
        if is_inverted:
            raise FinetuneError(
                f"other_than={label} has no meaning for tags, since an image may have several.\n"
                "Set each tag's threshold in turn with label=NAME."
            )
        return threshold.TagThreshold(parsing.find_output_index(self.classes, label))

    def reset_threshold(self, output_index: int) -> Self:
        thresholds = (0.5 if i == output_index else t for i, t in enumerate(self.thresholds))
        return replace(self, thresholds=tuple(thresholds))

    def select_outputs(
        self, outputs: np.ndarray, names: Mapping[str, str]
    ) -> tuple[Self, np.ndarray]:
        indices = np.array([self.classes.index(name) for name in names])
        thresholds = tuple(self.thresholds[i] for i in indices)
        task = replace(self, classes=tuple(names.values()), thresholds=thresholds)
        return task, take_columns(outputs, indices)

    def rename_target(self, target: Target, names: Mapping[str, str]) -> LabelSet:
        tags = cast(LabelSet, target).names
        return LabelSet(tuple(sorted(names[tag] for tag in tags if tag in names)))


def _read_tags(index: Index) -> dict[Sample, list[str]]:
    """Return the labelled samples' tags. A blank cell is no tags, unless its split is blank."""
    separator = parsing.detect_separator({s.label for s in index.samples if s.label})
    if separator == " " and not index.free_text:
        separator = LABEL_SEPARATOR
    labeled_splits = {sample.split for sample in index.samples if sample.label}
    sample_tags = {
        sample: parsing.split_tags(sample.label or "", separator)
        for sample in index.samples
        if sample.label is not None or (sample.row and sample.split in labeled_splits)
    }
    for sample, tags in sample_tags.items():
        if any(LABEL_SEPARATOR in tag for tag in tags):
            location = locate_label(index, sample)
            raise FinetuneError(f'{location} has a tag that holds "{LABEL_SEPARATOR}". Rename it.')
    return sample_tags


def _compute_average_precision(output: np.ndarray, labels: np.ndarray) -> float:
    _, predicted_positives, true_positives = threshold.count_positives(output, labels)
    precisions = true_positives / predicted_positives
    return float(np.diff(true_positives, prepend=0) @ precisions / max(true_positives[-1], 1))
