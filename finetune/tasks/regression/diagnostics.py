"""Diagnostics for regression."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from finetune.tasks import diagnostics as base
from finetune.tasks.diagnostics import Baseline, EvaluatedSplit, LabelScores, Weaknesses
from finetune.tasks.intervals import count_effective_groups, count_groups
from finetune.tasks.metrics import Metrics, Table

_BIN_COUNT = 5
_LIKELY_WRONG_RATIO = 2.2  # of an error to the half-width of the prediction interval
_WEAK_RATIO = 1.3  # of a bin's error to the overall error
_MAX_LOG_RATIO = math.log(100)  # of 1 - R² at an end of its interval to its estimate


class LabelBin(NamedTuple):
    """The errors of the images whose labels lie in one range."""

    name: str
    error: float
    bias: float
    coverage: float
    image_count: int
    group_count: int


@dataclass(frozen=True)
class RegressionDiagnostics(base.Diagnostics):
    interval: float  # half the width of the prediction interval
    deviation: float  # of the training labels

    metric_title = "R²"
    calibrated_parameter = "interval"
    editor = "number"

    def format_secondary_metrics(self, metrics: Metrics) -> str:
        error, coverage = metrics["mae"], metrics["coverage"]
        return f"mean absolute error {error:.4g}; {coverage:.0%} inside their intervals"

    def compute_interval(self, split: EvaluatedSplit) -> list[float]:
        """Use a jackknife of log(1 - R²), which is far less skewed than R²."""
        jackknife = self._compute_jackknife(split, lambda r2: math.log(max(1 - r2, 1e-12)))
        (variance, quantile), r2 = jackknife or (math.inf, 1), split.metrics["r2"]
        ratio = math.exp(min(quantile * math.sqrt(variance), _MAX_LOG_RATIO))
        # Where every prediction is exact the folds agree, yet one more group could be wrong.
        low = min(1 - (1 - r2) * ratio, r2 - 1 / count_effective_groups(split.groups))
        return [low, 1 - (1 - r2) / ratio]

    def compute_baseline(self, split: EvaluatedSplit) -> Baseline:
        error = np.abs(split.labels - split.labels.mean()).mean()
        return Baseline(
            f"always predicting the mean, whose mean absolute error is {error:.4g}", 0.0
        )

    def _compute_bins(self, splits: Sequence[EvaluatedSplit]) -> list[LabelBin]:
        columns = [(self.task.decode_outputs(s.outputs), s.labels, s.groups) for s in splits]
        predicted, labels, groups = map(np.concatenate, zip(*columns, strict=True))
        if len(edges := np.unique(labels)) > 2 * _BIN_COUNT:
            edges = np.quantile(labels, np.arange(1, _BIN_COUNT) / _BIN_COUNT)
        indices, bins = np.searchsorted(edges, labels), []
        for mask in np.unique(indices)[:, None] == indices:
            values, residuals = labels[mask], predicted[mask] - labels[mask]
            name = " to ".join(dict.fromkeys(f"{end:.4g}" for end in (values.min(), values.max())))
            errors, sizes = np.abs(residuals), (len(values), count_groups(groups[mask]))
            coverage = (errors <= self.interval).mean()
            bins.append(LabelBin(name, errors.mean(), residuals.mean(), coverage, *sizes))
        return bins

    def find_weaknesses(self, splits: Sequence[EvaluatedSplit]) -> Weaknesses:
        bins = self._compute_bins(splits)
        if not (large := [b for b in bins if b.group_count >= base.MIN_GROUP_COUNT]):
            return Weaknesses(["Too few independent images to evaluate any range of the labels."])
        overall = np.average([b.error for b in bins], weights=[b.image_count for b in bins])
        worst = max(large, key=lambda b: b.error)
        if worst.error <= _WEAK_RATIO * overall:
            return Weaknesses(["The error is about the same over the whole range of the labels."])
        direction = f", mostly too {'high' if worst.bias > 0 else 'low'}"
        sentence = (
            f"The error is largest where the label is {worst.name}: {worst.error:.3g} on "
            f"average{direction if abs(worst.bias) > worst.error / 2 else ''}."
        )
        return Weaknesses([sentence], [worst.name])

    def score_labels(self, outputs: np.ndarray, labels: np.ndarray) -> LabelScores:
        """The odds are (residual / interval)², so even at the edge of the prediction interval."""
        residuals = labels - self.task.decode_outputs(outputs)
        reasons = [f"{abs(r):.3g} {'above' if r > 0 else 'below'} the estimate" for r in residuals]
        ratios = np.abs(residuals) / max(self.interval, 1e-6 * self.deviation)
        return LabelScores(np.square(ratios), ratios >= _LIKELY_WRONG_RATIO, reasons)

    def create_panels(self, split: EvaluatedSplit) -> base.ReportPanels:
        tiles = {
            "mean absolute error": f"{split.metrics['mae']:.4g}",
            "root mean square error": f"{split.metrics['rmse']:.4g}",
            f"inside ±{self.interval:.3g}": f"{split.metrics['coverage']:.0%}",
        }
        table: Table = [("label", "mean absolute error", "bias", "inside the interval", "images")]
        table += (
            (b.name, f"{b.error:.3g}", f"{b.bias:+.3g}", f"{b.coverage:.0%}", b.image_count)
            for b in sorted(self._compute_bins([split]), key=lambda b: -b.error)
        )
        points = np.column_stack([split.labels, self.task.decode_outputs(split.outputs)])
        return base.ReportPanels(tiles, "Errors by label range", table, scatter_points=points)
