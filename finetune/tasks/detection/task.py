"""Object detection with an anchor-free head on a grid of stride 8."""

import inspect
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, NoReturn, Self, cast

import numpy as np
from PIL import Image

from finetune._internal.drawing import draw_box, get_class_color
from finetune._internal.layer_spec import LayerSpec
from finetune.data.images.geometry import Shape
from finetune.data.index import BOXES, Index, sort_naturally
from finetune.data.splits import find_rarest_names
from finetune.data.targets import OBJECT, Boxes, Target, format_counts
from finetune.data.views import DenseView
from finetune.errors import FinetuneError, format_list
from finetune.tasks.base import Calibration, Groups
from finetune.tasks.dense import (
    DecoderTask,
    Resolution,
    Schedule,
    Size,
    list_training_targets,
)
from finetune.tasks.detection import boxes, metrics
from finetune.tasks.detection.diagnostics import DetectionDiagnostics
from finetune.tasks.metrics import Metrics
from finetune.tasks.parsing import find_canonical_spellings, match_spellings

_PREFERRED_RANGE = (16, 30)
_SMALL_QUANTILE = 0.1  # of the boxes' sides
# In cells, the side that a small box should have, and the least at which it is learned.
_PREFERRED_SIDE, _MIN_SIDE = 1.4, 0.7
_SUFFICIENT_BOX_COUNT = 200  # of the rarest class
_TRAINING_BOX_COUNT, _EPOCH_RANGE = 2000, (10, 20)  # that class's boxes, summed over all epochs
_MIN_VISIBLE_FRACTION = 0.4  # of a box that a view crops
_INITIAL_DISTANCE, _INITIAL_SCORE = -3.0, -4.0  # logits
_CORRECT_COLOR, _FALSE_COLOR, _MISSED_COLOR = (40, 230, 110), (255, 60, 60), (255, 210, 0)


class Box(NamedTuple):
    """In pixels of the upright image."""

    label: str
    confidence: float
    x_min: float
    y_min: float
    x_max: float
    y_max: float


class DetectionPrediction(NamedTuple):
    path: str
    boxes: list[Box] | None  # the likeliest first
    error: str | None = None
    unfamiliar: bool | None = None
    size: Size | None = None  # the width and the height of the upright image

    def to_row(self) -> list[object]:
        return [*self.boxes[0]] if self.boxes else [None] * len(Box._fields)


@dataclass(frozen=True)
class Detection(DecoderTask):
    min_confidence: float = 0.3

    name = "detection"
    annotation = BOXES
    metric_names = ("map50", "map50_95")
    columns = Box._fields
    output_name = "detections"
    stride = 8

    @classmethod
    def from_index(cls, index: Index) -> tuple[Self, Index]:
        targets: list[Boxes] = list_training_targets(index)
        names = (
            n for t in targets for n, kind in zip(t.names, t.kinds, strict=True) if kind == OBJECT
        )
        if not (classes := {*find_canonical_spellings(names).values()}):
            raise FinetuneError(f"{index.origin} has no training image with a box.")
        return cls(tuple(sort_naturally(classes))), index

    def describe(self) -> str:
        count = len(self.classes)
        return f"boxes of {count} class{'es' * (count > 1)} ({format_list(self.classes)})"

    def parse_targets(self, index: Index) -> Index:
        """Respell the names. An ignored box of an unknown class is dropped."""
        targets = [cast(Boxes, sample.target) for sample in index.samples]
        labels = {
            n for t in targets for n, kind in zip(t.names, t.kinds, strict=True) if kind == OBJECT
        }
        names = match_spellings(index, "boxes of classes", labels, self.classes)
        names |= {name: name for name in self.classes}

        def rename_boxes(target: Boxes) -> Boxes:
            rows = [row for row, name in enumerate(target.names) if name in names]
            renamed = tuple(names[target.names[row]] for row in rows)
            return Boxes(renamed, target.corners[rows], target.kinds[rows])

        pairs = zip(index.samples, map(rename_boxes, targets), strict=True)
        return replace(index, samples=[replace(sample, target=target) for sample, target in pairs])

    def _unpack_boxes(self, target: Target) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        assert isinstance(target, Boxes)
        return target.corners, np.array([*map(self.classes.index, target.names)], int), target.kinds

    def get_strata(self, targets: Sequence[Target]) -> list[str]:
        return find_rarest_names([target.names for target in cast(Sequence[Boxes], targets)])

    def count_targets(self, targets: Sequence[Target]) -> dict[str, int]:
        counts = Counter(name for target in cast(Sequence[Boxes], targets) for name in target.names)
        return {f"{name} boxes": counts[name] for name in self.classes}

    def choose_resolution(self, targets: Sequence[Target]) -> Resolution:
        """Every class counts equally in the mAP, so a small one matters even if it is rare."""
        corners, classes, _ = map(
            np.concatenate, zip(*map(self._unpack_boxes, targets), strict=True)
        )
        sides = (corners[:, 2:] - corners[:, :2]).prod(1) ** 0.5
        small_side = float(np.quantile(sides, _SMALL_QUANTILE))
        medians = (np.median(sides[classes == index]) for index in np.unique(classes))
        preferred = np.clip(_PREFERRED_SIDE / min(small_side, *medians), *_PREFERRED_RANGE)
        return Resolution(float(preferred), _MIN_SIDE / small_side)

    def choose_schedule(self, targets: Sequence[Target]) -> Schedule:
        """The rarest class is the slowest to learn, and further epochs overfit."""
        box_count = max(1, min(self.count_targets(targets).values()))
        epoch_count = int(np.clip(round(_TRAINING_BOX_COUNT / box_count), *_EPOCH_RANGE))
        return Schedule(epoch_count, 2, box_count >= _SUFFICIENT_BOX_COUNT)

    def get_initial_biases(self) -> list[np.ndarray]:
        scores = np.full(len(self.classes), _INITIAL_SCORE, np.float32)
        return [np.full(4, _INITIAL_DISTANCE, np.float32), scores]

    def encode_grid(self, target: Boxes, view: DenseView, grid: Shape) -> np.ndarray:
        corners, classes, kinds = self._unpack_boxes(target)
        moved = view.transform_boxes(corners)
        visible, whole = ((x[:, 2:] - x[:, :2]).prod(1) for x in (moved.clip(0, 1), moved))
        is_ignored = (kinds != OBJECT) | (visible < _MIN_VISIBLE_FRACTION * whole)
        return boxes.encode_boxes(moved.clip(0, 1), classes, is_ignored, grid)

    def create_loss(self, label_smoothing: float) -> Any:
        return boxes.compute_loss

    def apply_activation(self, logits: np.ndarray) -> np.ndarray:
        return 1 / (1 + np.exp(-logits.clip(-60)))

    def describe_activation(self) -> list[LayerSpec]:
        return [LayerSpec("Activation", {"activation": "sigmoid", "name": self.output_name})]

    def describe_postprocessing(self) -> list[str]:
        return [
            inspect.getsource(boxes.compute_overlaps),
            inspect.getsource(boxes.decode_boxes),
            f"boxes = decode_boxes(detections, {self.min_confidence}, {boxes.MAX_DETECTIONS})",
            "boxes[:, :4] *= size * 2  # x_min, y_min, x_max, y_max, confidence, class index",
        ]

    def calibrate(
        self, scores: np.ndarray, labels: np.ndarray, balanced: bool, groups: Groups = None
    ) -> Calibration:
        return Calibration(self.set_min_confidence(metrics.select_confidence(scores)), 1.0, 0.0)

    def set_min_confidence(self, min_confidence: float) -> Self:
        if not 0 < min_confidence <= 1:
            raise FinetuneError(
                f"min_confidence must be over 0 and at most 1, not {min_confidence}."
            )
        return replace(self, min_confidence=min_confidence)

    def summarize_output(self, output: np.ndarray, target: Target) -> np.ndarray:
        detections = boxes.decode_boxes(output, boxes.MIN_CONFIDENCE, boxes.MAX_DETECTIONS)
        return metrics.summarize_detections(
            detections, *self._unpack_boxes(target), len(self.classes)
        )

    def compute_metrics(self, outputs: np.ndarray, labels: np.ndarray) -> Metrics:
        return metrics.compute_metrics(self.classes, outputs, self.min_confidence)

    def format_output(self, summary: np.ndarray) -> str:
        [counts] = metrics.Matches.from_summaries(summary[None]).count_detections(
            self.min_confidence
        )
        return format_counts(dict(zip(self.classes, map(int, counts), strict=True)))

    def _decode_output(self, output: np.ndarray) -> np.ndarray:
        return boxes.decode_boxes(output, self.min_confidence, boxes.MAX_DETECTIONS)

    def count_predictions(self, outputs: np.ndarray) -> dict[str, int]:
        rows = (row for output in outputs for row in self._decode_output(output))
        return Counter(self.classes[int(row[5])] for row in rows)

    def create_prediction(
        self, path: str, output: np.ndarray | str, top_k: int = 1, size: Size = (1, 1)
    ) -> DetectionPrediction:
        if isinstance(output, str):
            return DetectionPrediction(path, None, output)
        found = [
            Box(
                self.classes[int(row[5])],
                round(float(row[4]), 7),
                *(row[:4] * (size * 2)).round(3).tolist(),
            )
            for row in self._decode_output(output)
        ]
        return DetectionPrediction(path, found, size=size)

    def format_rows(self, prediction: Any) -> list[list[object]]:
        return [[*box] for box in prediction.boxes] or [prediction.to_row()]

    def to_record(self, prediction: Any) -> dict[str, Any]:
        found = prediction.boxes and [box._asdict() for box in prediction.boxes]
        return prediction._asdict() | {"boxes": found}

    def draw_map(self, prediction: Any, load_image: Callable[[], Image.Image]) -> Image.Image:
        image = load_image()
        for box in reversed(prediction.boxes):
            corners, color = (
                np.divide(box[2:], prediction.size * 2),
                get_class_color(self.classes.index(box.label)),
            )
            draw_box(image, corners, color, f"{box.label} {box.confidence:.2f}")
        return image

    def draw_target(self, image: Image.Image, target: Target) -> Image.Image:
        image, (corners, classes, _) = image.copy(), self._unpack_boxes(target)
        for box, index in zip(corners, classes, strict=True):
            draw_box(image, box, get_class_color(index), self.classes[index])
        return image

    def draw_overlay(self, image: Image.Image, target: Target, output: np.ndarray) -> Image.Image:
        image, detections = image.copy(), self._decode_output(output)
        corners, classes, kinds = self._unpack_boxes(target)
        matches = metrics.match_boxes(detections, corners, classes, kinds)[:, 0]
        for row in detections[matches >= 0]:
            draw_box(image, row[:4], _CORRECT_COLOR, "")
        for index in np.setdiff1d(np.flatnonzero(kinds == OBJECT), matches):
            draw_box(image, corners[index], _MISSED_COLOR, self.classes[classes[index]])
        for row in detections[matches < 0]:
            draw_box(image, row[:4], _FALSE_COLOR, f"{self.classes[int(row[5])]} {row[4]:.2f}")
        return image

    @property
    def diagnostics(self) -> DetectionDiagnostics:
        return DetectionDiagnostics(self, self.min_confidence)

    def create_threshold(self, label: str, is_inverted: bool) -> NoReturn:
        raise FinetuneError(
            "threshold does not support task=detection.\n"
            f"Give predict, evaluate or serve a min_confidence; it is {self.min_confidence:.3g}."
        )
