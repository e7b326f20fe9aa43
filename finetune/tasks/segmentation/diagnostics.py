"""The verdict and the report of semantic segmentation."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from finetune.tasks.diagnostics import Baseline, EvaluatedSplit, RegionDiagnostics


@dataclass(frozen=True)
class SegmentationDiagnostics(RegionDiagnostics):
    class_metric = "iou"
    class_columns: ClassVar = {"iou": "IoU"}
    overlay_legend = "The mask is on the left, and the prediction on the right."

    @property
    def metric_title(self) -> str:
        return "mean IoU"

    def compute_baseline(self, split: EvaluatedSplit) -> Baseline:
        areas = split.outputs[:, 1:].sum(0, float).reshape(3, -1)[2]
        metric = float(areas.max() / max(1, areas.sum()) / max(1, np.count_nonzero(areas)))
        name = self.task.classes[areas.argmax()]
        return Baseline(f'predicting "{name}" everywhere, which scores {metric:.3f}', metric)
