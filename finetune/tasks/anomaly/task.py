"""Anomaly detection. The output is a heat map whose peak is the score, and 1 the threshold."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, NoReturn, Self, cast

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image, ImageFilter

from finetune._internal.drawing import blend_heatmap, resize_map
from finetune._internal.layer_spec import LayerSpec
from finetune.data.index import NORMAL_IMAGES, Index
from finetune.data.targets import ANOMALOUS, NORMAL, AnomalyLabel, Mask, Target
from finetune.data.views import DenseView
from finetune.errors import FinetuneError, create_unknown_value_error
from finetune.heads.memory_bank import find_outliers
from finetune.tasks.anomaly import metrics
from finetune.tasks.anomaly.diagnostics import AnomalyDiagnostics
from finetune.tasks.anomaly.threshold import count_required_images, select_threshold
from finetune.tasks.base import Calibration, Groups
from finetune.tasks.dense import DenseTask, Resolution
from finetune.tasks.intervals import count_groups
from finetune.tasks.metrics import Metrics

MIN_IMAGE_COUNT = 5
# The side of the patches whose distances are pooled. Their mean of fourth powers favors a defect
# that spans several patches, without hiding one that is smaller.
_WINDOW = 2
_RESOLUTION = 24
_HEAT_RANGE = (0.7, 1.4)  # from transparent to the brightest color
_MASK_COLOR = (0, 255, 120)


class AnomalyPrediction(NamedTuple):
    """A `score` over 1 is anomalous. `heatmap` covers the whole image, on the score's scale."""

    path: str
    label: str | None
    score: float | None
    error: str | None = None
    unfamiliar: bool | None = None
    heatmap: np.ndarray | None = None

    def to_row(self) -> list[object]:
        return [self.label, self.score]


@dataclass(frozen=True)
class Anomaly(DenseTask):
    false_positive_rate: float = 0.05  # that the threshold is set for
    normal_count: int = 0  # the independent normal images that it was set on

    name = "anomaly"
    annotation = NORMAL_IMAGES
    metric_names = ("auroc", "false_positive_rate")
    columns = ("label", "score")
    output_name = "heatmap"

    @classmethod
    def from_index(cls, index: Index) -> tuple[Self, Index]:
        """An anomalous image among the training images is moved to the validation split."""
        samples = [
            replace(s, split="val") if s.label != NORMAL and s.split in (None, "train") else s
            for s in index.samples
        ]
        return cls((NORMAL, ANOMALOUS)), replace(index, samples=samples)

    def describe(self) -> str:
        return "normal images, for anomaly detection"

    def parse_target(self, label: str) -> AnomalyLabel:
        if label not in self.classes:
            raise create_unknown_value_error("label", label, self.classes)
        return AnomalyLabel(label == ANOMALOUS)

    def parse_targets(self, index: Index) -> Index:
        def parse_sample(label: str | None, mask: Target | None) -> AnomalyLabel:
            target = self.parse_target(str(label))
            return (
                replace(target, mask=mask)
                if target.is_anomalous and isinstance(mask, Mask)
                else target
            )

        samples = [replace(s, target=parse_sample(s.label, s.target)) for s in index.samples]
        return replace(index, samples=samples)

    def encode_targets(self, targets: Sequence[Target]) -> np.ndarray:
        return np.array([t.is_anomalous for t in cast(Sequence[AnomalyLabel], targets)], int)

    def get_strata(self, targets: Sequence[Target]) -> list[str]:
        return [*map(str, targets)]

    def count_labels(self, labels: np.ndarray) -> dict[str, int]:
        return dict(zip(self.classes, np.bincount(labels, minlength=2).tolist(), strict=True))

    def check_trainable(self, targets: Sequence[Target], skip_reason: str) -> None:
        if len(targets) < MIN_IMAGE_COUNT:
            raise FinetuneError(
                f"task=anomaly needs {MIN_IMAGE_COUNT} or more normal training images, and there "
                f"are {len(targets)}.\nAdd more."
            )

    def choose_resolution(self, targets: Sequence[Target]) -> Resolution:
        return Resolution(_RESOLUTION)

    def apply_activation(self, logits: np.ndarray) -> np.ndarray:
        """`logits` are each patch's distances to the entries of the memory bank."""
        powers = logits.min(-1, keepdims=True) ** 4
        return sliding_window_view(powers, (_WINDOW, _WINDOW), (1, 2)).mean((-2, -1)) ** 0.25

    def describe_activation(self) -> list[LayerSpec]:
        module, minimum = "keras.src.ops.numpy", {"axis": -1, "keepdims": True, "name": "nearest"}
        return [
            LayerSpec("Min", minimum, (), module),
            *(LayerSpec("Square", {"name": f"power_{n}"}, (), module) for n in (2, 4)),
            LayerSpec("AveragePooling2D", {"pool_size": _WINDOW, "strides": 1, "name": "window"}),
            *(LayerSpec("Sqrt", {"name": f"root_{n}"}, (), module) for n in (2, 4)),
            LayerSpec("Identity", {"name": self.output_name}),
        ]

    def describe_postprocessing(self) -> list[str]:
        return ["score = heatmap.max()", "label = classes[int(score > 1)]"]

    def create_loss(self, label_smoothing: float) -> NoReturn:
        raise FinetuneError("task=anomaly has no loss to train with.")

    def calibrate(
        self, scores: np.ndarray, labels: np.ndarray, balanced: bool, groups: Groups = None
    ) -> Calibration:
        is_normal = labels == 0
        groups = np.arange(len(labels)) if groups is None else groups
        normal_scores = scores[is_normal, metrics.SCORE].astype(float)
        threshold = select_threshold(normal_scores, groups[is_normal], self.false_positive_rate)
        count = count_groups(groups[is_normal][~find_outliers(normal_scores)])
        return Calibration(replace(self, normal_count=count), 1 / threshold, 0.0)

    def set_false_positive_rate(self, rate: float) -> Self:
        if (count := self.normal_count) < (required := count_required_images(rate)):
            lowest = f"The lowest rate that they support is {1 / (count + 1) + 5e-5:.4f}"
            raise FinetuneError(
                f"false_positive_rate={rate:g} needs {required:,} independent normal images, and "
                f"this run has {count:,}.\n{lowest}. For a lower one, train on more."
            )
        return replace(self, false_positive_rate=rate)

    def rescale_outputs(self, outputs: np.ndarray, labels: np.ndarray, scale: float) -> np.ndarray:
        outputs = outputs.copy()
        outputs[:, metrics.SCORE] *= scale
        outputs[:, 0] = metrics.compute_errors(outputs[:, metrics.SCORE], labels)
        return outputs

    def summarize_output(self, output: np.ndarray, target: Target) -> np.ndarray:
        assert isinstance(target, AnomalyLabel)
        return metrics.summarize_heatmap(_pad_heatmap(output), target)

    def decode_outputs(self, outputs: np.ndarray) -> np.ndarray:
        return (outputs[:, metrics.SCORE] > 1).astype(int)

    def compute_metrics(self, outputs: np.ndarray, labels: np.ndarray) -> Metrics:
        return metrics.compute_metrics(self.classes, outputs, labels)

    def format_output(self, summary: np.ndarray) -> str:
        return self.classes[int(summary[metrics.SCORE] > 1)]

    def get_scored_columns(self) -> list[str]:
        return ["predicted", "score"]

    def format_scored_prediction(self, output: np.ndarray, label: np.ndarray) -> list[object]:
        return [self.format_output(output), round(float(output[metrics.SCORE]), 6)]

    def count_predictions(self, outputs: np.ndarray) -> dict[str, int]:
        return self.count_labels((outputs.max((1, 2, 3)) > 1).astype(int))

    def create_prediction(
        self, path: str, output: np.ndarray | str, top_k: int = 1
    ) -> AnomalyPrediction:
        if isinstance(output, str):
            return AnomalyPrediction(path, None, None, output)
        score, heatmap = float(output.max()), _pad_heatmap(output)
        return AnomalyPrediction(path, self.classes[score > 1], round(score, 6), heatmap=heatmap)

    def to_record(self, prediction: Any) -> dict[str, Any]:
        return {key: value for key, value in prediction._asdict().items() if key != "heatmap"}

    def draw_target(self, image: Image.Image, target: Target) -> Image.Image:
        if not isinstance(target, AnomalyLabel) or not target.mask:
            return image
        defects = DenseView().transform_mask(target.mask.read(), image.size[::-1], 0) > 0
        outline = Image.fromarray(defects).convert("L").filter(ImageFilter.FIND_EDGES)
        return Image.composite(Image.new("RGB", image.size, _MASK_COLOR), image, outline)

    def draw_overlay(self, image: Image.Image, target: Target, output: np.ndarray) -> Image.Image:
        return self.draw_target(_draw_heatmap(image, _pad_heatmap(output)), target)

    def draw_map(self, prediction: Any, load_image: Callable[[], Image.Image]) -> Image.Image:
        return _draw_heatmap(load_image(), prediction.heatmap)

    @property
    def diagnostics(self) -> AnomalyDiagnostics:
        return AnomalyDiagnostics(self, self.false_positive_rate, self.normal_count)

    def create_threshold(self, label: str, is_inverted: bool) -> NoReturn:
        raise FinetuneError(
            "with task=anomaly, the threshold comes from the normal images alone.\n"
            "Set only false_positive_rate, such as false_positive_rate=0.01."
        )


def _pad_heatmap(output: np.ndarray) -> np.ndarray:
    """Return a map that covers the whole image. A window's center lies between its patches."""
    return np.pad(output[..., 0].repeat(2, 0).repeat(2, 1), _WINDOW - 1, "edge")


def _draw_heatmap(image: Image.Image, heatmap: np.ndarray) -> Image.Image:
    """The colors have one meaning in every image, so a normal one stays almost clear."""
    return blend_heatmap(image, np.interp(resize_map(heatmap, image.size), _HEAT_RANGE, (0, 1)))
