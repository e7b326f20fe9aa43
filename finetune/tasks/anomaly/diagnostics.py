"""The verdict and the label issues of anomaly detection."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from finetune.data.targets import ANOMALOUS, NORMAL
from finetune.heads.memory_bank import find_outliers
from finetune.tasks.anomaly.metrics import SCORE
from finetune.tasks.anomaly.threshold import count_required_images
from finetune.tasks.diagnostics import (
    Baseline,
    Diagnostics,
    EvaluatedSplit,
    LabelScores,
    ReportPanels,
    Weaknesses,
    format_class_table,
)
from finetune.tasks.intervals import Proportion, count_effective_groups
from finetune.tasks.metrics import Metrics, Table

_TITLES = {
    "pixel_auroc": "pixel AUROC",
    "recall": "recall",
    "false_positive_rate": "false-positive rate",
}


@dataclass(frozen=True)
class AnomalyDiagnostics(Diagnostics):
    false_positive_rate: float
    normal_count: int

    calibrated_parameter = "threshold"
    overlay_legend = "The heat map is red at the threshold, and a mask is outlined in green."
    unmeasured_summary = (
        "The AUROC is not measured: it needs normal and anomalous images in one split. Put some "
        "anomalous ones in a directory beside the normal ones."
    )

    @property
    def metric_title(self) -> str:
        return "AUROC"

    def format_secondary_metrics(self, metrics: Metrics) -> str:
        return ", ".join(f"{title} {value}" for title, value in _format_tiles(metrics).items())

    def compute_metrics(
        self, outputs: np.ndarray, labels: np.ndarray, groups: np.ndarray
    ) -> dict[str, Any]:
        metrics, is_flagged = (
            super().compute_metrics(outputs, labels, groups),
            outputs[:, SCORE] > 1,
        )
        for name, rows in (("recall", labels == 1), ("false_positive_rate", labels == 0)):
            if rows.any():
                rate = Proportion.estimate(is_flagged[rows], groups[rows])
                metrics[f"{name}_interval"] = rate.compute_interval()
        return metrics

    def compute_interval(self, split: EvaluatedSplit) -> list[float] | None:
        """DeLong's variance, by group, in Wilson's interval, which stays wide at an AUROC of 1."""
        if (auroc := split.metrics["auroc"]) is None:
            return None
        scores, is_anomalous = split.outputs[:, SCORE], split.labels == 1
        indices = np.unique(split.groups, return_inverse=True)[1]
        influences = np.zeros(len(scores))
        for rows, sign in ((is_anomalous, 1), (~is_anomalous, -1)):
            others = np.sort(sign * scores[~rows])
            ranks = sum(np.searchsorted(others, sign * scores[rows], s) for s in ("left", "right"))  # type: ignore[call-overload]
            influences[rows] = (ranks / 2 / len(others) - auroc) / rows.sum()
        variance = np.square(np.bincount(indices, influences)).sum()
        count = 2 * min(
            count_effective_groups(split.groups[x]) for x in (is_anomalous, ~is_anomalous)
        )
        return Proportion(auroc, count, variance * count).compute_interval()

    def compute_baseline(self, split: EvaluatedSplit) -> Baseline:
        return Baseline("chance, which scores 0.500", 0.5)

    def find_weaknesses(self, splits: Sequence[EvaluatedSplit]) -> Weaknesses:
        count = self.normal_count
        if count >= (required := count_required_images(self.false_positive_rate)):
            return Weaknesses([])
        sentence = (
            f"A false-positive rate of {self.false_positive_rate:.0%} needs {required} independent "
            f"normal images, and there are {count}: the threshold is extrapolated."
        )
        return Weaknesses([sentence])

    def score_labels(self, outputs: np.ndarray, labels: np.ndarray) -> LabelScores:
        """An anomalous label is never declared wrong: the model may have missed the defect."""
        scores, is_normal = outputs[:, SCORE].astype(float), labels == 0
        is_outlier = np.zeros(len(scores), bool)
        if is_normal.any():
            is_outlier[is_normal] = find_outliers(scores[is_normal])
        odds = np.where(is_normal, scores, np.minimum(1, 1 / scores.clip(1e-6))) ** 4
        reasons = [f"its score is {score:.2f} times the threshold" for score in scores]
        suggestions = [ANOMALOUS if score > 1 else NORMAL for score in scores]
        return LabelScores(odds, is_outlier & (scores > 1), reasons, suggestions)

    def format_table(self, metrics: Metrics) -> Table:
        return format_class_table("label", metrics)

    def create_panels(self, split: EvaluatedSplit) -> ReportPanels:
        cells = 2 * split.labels + self.task.decode_outputs(split.outputs)
        matrix, table = (
            np.bincount(cells, minlength=4).reshape(2, 2),
            self.format_table(split.metrics),
        )
        return ReportPanels(_format_tiles(split.metrics), "At the threshold", table, matrix)


def _format_tiles(metrics: Metrics) -> dict[str, str]:
    return {title: f"{metrics[k]:.3f}" for k, title in _TITLES.items() if metrics[k] is not None}
