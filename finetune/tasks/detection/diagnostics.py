"""The verdict and the label issues of object detection."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from finetune.tasks.detection.metrics import UNLABELED_CONFIDENCE, Matches
from finetune.tasks.diagnostics import Baseline, EvaluatedSplit, LabelScores, RegionDiagnostics
from finetune.tasks.metrics import Metrics

_TILES = {
    "map50_95": "mAP50-95",
    "precision": "precision",
    "recall": "recall",
    "count_error": "count error",
}


@dataclass(frozen=True)
class DetectionDiagnostics(RegionDiagnostics):
    min_confidence: float

    class_metric = "ap50"
    class_columns: ClassVar = {"ap50": "AP50", "ap50_95": "AP50-95", "count_error": "count error"}
    calibrated_parameter = "confidence threshold"
    overlay_legend = (
        "Green boxes are found, yellow ones are missed, and red ones are false positives."
    )

    @property
    def metric_title(self) -> str:
        return "mAP50"

    def format_tiles(self, metrics: Metrics) -> dict[str, str]:
        return {title: f"{metrics[key]:.3f}" for key, title in _TILES.items()}

    def compute_baseline(self, split: EvaluatedSplit) -> Baseline:
        return Baseline("detecting nothing, which scores 0", 0.0)

    def score_labels(self, outputs: np.ndarray, labels: np.ndarray) -> LabelScores:
        """A box is likely missing where a detection is as confident as a typical correct one."""
        confidences, matches = (
            outputs[:, UNLABELED_CONFIDENCE].astype(float),
            Matches.from_summaries(outputs),
        )
        correct = matches.confidences[matches.is_correct & 1 > 0]
        typical = max(float(np.median(correct)) if len(correct) else 1, self.min_confidence)
        reasons = [
            f"a detection with a confidence of {confidence:.2f} has no box"
            if confidence >= self.min_confidence
            else "every detection has a box"
            for confidence in confidences
        ]
        return LabelScores(
            (confidences / self.min_confidence) ** 4, confidences >= typical, reasons
        )
