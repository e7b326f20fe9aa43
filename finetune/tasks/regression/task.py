"""Regression: one number for each image. Logits are standardized; labels and outputs are not."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple, NoReturn, Self, cast

import numpy as np

from finetune._internal.layer_spec import LayerSpec
from finetune.data.index import Index
from finetune.data.targets import Target, Value
from finetune.errors import FinetuneError
from finetune.tasks.base import Calibration, Groups, Task
from finetune.tasks.explanation import Explainer
from finetune.tasks.intervals import compute_design_effect
from finetune.tasks.metrics import BaseMetrics
from finetune.tasks.parsing import GROUPED_BY_COMMAS, locate_label, map_labels, parse_number
from finetune.tasks.regression.diagnostics import RegressionDiagnostics
from finetune.tasks.regression.transfer import SharedValue

if TYPE_CHECKING:
    import keras

COVERAGE = 0.9  # of the prediction interval
_MISSING_LABELS = {"nan", "na", "n/a", "#n/a", "null", "none"}
_MIN_BOUND_FRACTION = 0.05  # this many labels at the minimum or maximum make it a bound
_MAX_STRATA = 10


class Estimate(NamedTuple):
    """`low` to `high` is the 90% prediction interval."""

    path: str
    value: float | None
    low: float | None
    high: float | None
    error: str | None = None
    unfamiliar: bool | None = None

    def to_row(self) -> list[object]:
        return [self.value, self.low, self.high]


class RegressionMetrics(BaseMetrics):
    r2: float
    mae: float
    rmse: float
    coverage: float  # the fraction of labels inside their prediction intervals


class RegressionExplainer(Explainer):
    is_signed = True

    def get_output_index(self, label: str) -> int:
        raise FinetuneError(f"label={label} has no effect on a model that gives a number. Omit it.")

    def describe_output(self, output: np.ndarray, output_index: int | None) -> dict[str, object]:
        return {"value": float(f"{output[0]:.7g}")}


@dataclass(frozen=True)
class Regression(Task):
    mean: float
    deviation: float
    bounds: tuple[float | None, float | None]  # outputs are clipped to these
    interval: float  # half the width of the prediction interval

    name = "regression"
    loss_tracks_error = True
    shared_outputs_class = SharedValue
    metric_names = ("r2", "mae")
    columns = ("value", "low", "high")
    output_name = "value"

    @classmethod
    def from_index(cls, index: Index) -> tuple[Self, Index]:
        index = _normalize_numbers(index)
        labels = [s.label for s in index.samples if s.label and s.split in (None, "train")]
        if not labels:
            raise FinetuneError(f"{index.origin} has no training image with a number.")
        values = np.sort([*map(float, labels)])
        if values[0] == values[-1]:
            raise FinetuneError(
                f"every training image in {index.origin} has the label {values[0]:g}, so there "
                "is nothing to learn.\nName another column with data.label_column=NAME."
            )
        min_count = max(3, _MIN_BOUND_FRACTION * len(values))
        low, high = (
            float(v) if (values == v).sum() >= min_count else None for v in values[[0, -1]]
        )
        return cls(("value",), float(values.mean()), float(values.std()), (low, high), 0), index

    def describe(self) -> str:
        return f"a number for each image (mean {self.mean:.4g}, deviation {self.deviation:.4g})"

    def normalize_labels(self, index: Index) -> Index:
        return _normalize_numbers(index)

    def parse_target(self, label: str) -> Value:
        return Value(float(label))

    def encode_targets(self, targets: Sequence[Target]) -> np.ndarray:
        return np.array([target.value for target in cast(Sequence[Value], targets)])

    def build_label_matrix(self, labels: np.ndarray) -> np.ndarray:
        return ((labels[:, None] - self.mean) / self.deviation).astype(np.float32)

    def get_strata(self, targets: Sequence[Target]) -> list[str]:
        values, count = self.encode_targets(targets), min(_MAX_STRATA, len(targets) // 10 + 1)
        bins = np.searchsorted(np.quantile(values, np.arange(1, count) / count), values)
        sizes = np.bincount(bins)
        # Unlike a class of one image, a bin of one value can be predicted from the others.
        return [str(index if sizes[index] > 1 else sizes.argmax()) for index in bins]

    def count_labels(self, labels: np.ndarray) -> dict[str, int]:
        low, high = self.mean - self.deviation, self.mean + self.deviation
        names = (f"under {low:.4g}", f"{low:.4g} to {high:.4g}", f"over {high:.4g}")
        counts = np.bincount(np.searchsorted([low, high], labels), minlength=3)
        return dict(zip(names, counts.tolist(), strict=True))

    def calibrate(
        self, scores: np.ndarray, labels: np.ndarray, balanced: bool, groups: Groups = None
    ) -> Calibration:
        """Fit a conformal interval: a quantile of the residuals, corrected for their groups."""
        # Regularization shrinks predictions to the mean. With bounds, a scale over 1 can undo that.
        scales = [1] if self.bounds == (None, None) else np.linspace(1, 1.5, 11)
        candidates = [
            np.abs(self.apply_activation(scores * scale)[:, 0] - labels) for scale in scales
        ]
        best = int(np.argmin([np.square(residuals).sum() for residuals in candidates]))
        residuals = candidates[best]
        is_small = residuals <= np.median(residuals)
        design_effect = 1 if groups is None else compute_design_effect(is_small, groups)
        rank = min(math.ceil(COVERAGE * (len(labels) + design_effect)), len(labels))
        interval = float(np.sort(residuals)[rank - 1])
        return Calibration(replace(self, interval=interval), float(scales[best]), 0.0)

    def apply_activation(self, logits: np.ndarray) -> np.ndarray:
        return np.clip(logits * self.deviation + self.mean, *self.bounds)

    def describe_activation(self) -> list[LayerSpec]:
        units = LayerSpec(
            "Rescaling", {"scale": self.deviation, "offset": self.mean, "name": "units"}
        )
        clips = [
            LayerSpec(op, {"name": f"bounded_{op.lower()}"}, (bound,), "keras.src.ops.numpy")
            for op, bound in zip(("Maximum", "Minimum"), self.bounds, strict=True)
            if bound is not None
        ]
        return [units, *clips, LayerSpec("Identity", {"name": self.output_name})]

    def create_loss(self, label_smoothing: float) -> keras.Loss:
        from keras import losses

        return losses.MeanSquaredError()

    def count_predictions(self, outputs: np.ndarray) -> dict[str, int]:
        return {}

    def decode_outputs(self, outputs: np.ndarray) -> np.ndarray:
        return outputs[:, 0].astype(float)

    def compute_margins(self, logits: np.ndarray) -> np.ndarray:
        return np.where(np.isfinite(logits[:, 0]), np.inf, 0)

    def compute_drift(self, outputs: np.ndarray, others: np.ndarray) -> np.ndarray:
        return super().compute_drift(outputs, others) / (2 * self.deviation)

    def compare_predictions(self, outputs: np.ndarray, others: np.ndarray) -> np.ndarray:
        """Two values agree within a tenth of the labels' standard deviation."""
        return self.compute_drift(outputs, others) <= 0.05

    def compute_distances(self, labels: np.ndarray, others: np.ndarray) -> np.ndarray:
        return np.abs(labels - others)

    def compute_errors(self, outputs: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return self.compute_distances(self.decode_outputs(outputs), labels)

    def compute_metrics(self, outputs: np.ndarray, labels: np.ndarray) -> RegressionMetrics:
        errors = self.compute_errors(outputs, labels)
        mse = float(np.square(errors).mean())
        return RegressionMetrics(
            r2=1 - mse / float(labels.var()) if np.ptp(labels) else 0.0,
            mae=float(errors.mean()),
            rmse=math.sqrt(mse),
            coverage=float((errors <= self.interval).mean()),
            loss=mse / self.deviation**2,
            photos=len(labels),
        )

    def create_prediction(self, path: str, output: np.ndarray | str, top_k: int = 1) -> Estimate:
        if isinstance(output, str):
            return Estimate(path, None, None, None, output)
        values = np.clip(output[0] + np.array([0, -self.interval, self.interval]), *self.bounds)
        value, low, high = (float(f"{value:.7g}") for value in values)
        return Estimate(path, value, low, high)

    def format_predicted_labels(self, outputs: np.ndarray) -> list[str]:
        digits = 3 - math.floor(math.log10(self.deviation))
        return [repr(round(value, digits)) for value in self.decode_outputs(outputs).tolist()]

    @property
    def diagnostics(self) -> RegressionDiagnostics:
        return RegressionDiagnostics(self, self.interval, self.deviation)

    @property
    def explainer(self) -> RegressionExplainer:
        return RegressionExplainer(self.classes)

    def create_threshold(self, label: str, is_inverted: bool) -> NoReturn:
        raise FinetuneError(
            "this run is a regression, which has no recall or precision.\n"
            f"Act on the low and high columns of predict, which are a {COVERAGE:.0%} interval, or "
            "label the images below and above your limit as two classes and train on those."
        )

    def find_changes(self, predicted: np.ndarray, others: np.ndarray) -> np.ndarray:
        """Every value changes a little, so only a quarter of the interval's width counts."""
        return self.compute_distances(predicted, others) > self.interval / 2


def _normalize_numbers(index: Index) -> Index:
    """Rewrite each label as the repr of a float. A blank or missing value becomes no label."""
    samples = {s.label: s for s in reversed(index.samples) if s.label}  # the first of each label
    samples = {label: s for label, s in samples.items() if label.lower() not in _MISSING_LABELS}
    grouped = [label for label in samples if GROUPED_BY_COMMAS.fullmatch(label)]
    ambiguous = [label for label in grouped if parse_number(label) != parse_number(label, False)]
    decimal_comma = any("," in label for label in samples.keys() - grouped)
    if ambiguous and not decimal_comma and all("," in label for label in samples):
        raise FinetuneError(
            f'{locate_label(index, samples[ambiguous[0]])}: the comma in "{ambiguous[0]}" could '
            "mark decimals or thousands.\n"
            "Save the numbers with a decimal point and no thousands separators."
        )
    numbers = {label: parse_number(label, decimal_comma) for label in samples}
    if invalid := [samples[label] for label, number in numbers.items() if number is None]:
        sample = min(invalid, key=lambda sample: sample.row or 0)
        raise FinetuneError(
            f'{locate_label(index, sample)}: "{sample.label}" is not a number.\n'
            "Correct it or leave it blank. If the labels are classes, add task=multiclass."
        )
    return map_labels(index, lambda s: repr(numbers[s.label]) if s.label in numbers else None)
