"""What the verdict, the label issues and the report need of a task, with generic defaults."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np

from finetune.errors import format_list
from finetune.tasks.intervals import compute_jackknife, count_effective_groups, count_groups
from finetune.tasks.metrics import Metrics, Table, format_metrics_table

MIN_GROUP_COUNT = 10  # a metric over fewer groups is mostly noise
MAX_LISTED_CLASSES = 3  # weak classes in the verdict
CHUNK_SIZE = 4096  # images
_WEAK_FRACTION = 0.75  # of the mean over the classes
_JACKKNIFE_FOLDS = 20
_MAX_JACKKNIFE_VALUES = 500_000


class Evaluator(Protocol):
    """What diagnostics need to know of their task. `Task` implements it."""

    metric_names: ClassVar[tuple[str, str]]

    @property
    def classes(self) -> tuple[str, ...]: ...
    def decode_outputs(self, outputs: np.ndarray) -> np.ndarray: ...
    def compute_metrics(self, outputs: np.ndarray, labels: np.ndarray) -> Metrics: ...
    def compute_errors(self, outputs: np.ndarray, labels: np.ndarray) -> np.ndarray: ...


class EvaluatedSplit(NamedTuple):
    outputs: np.ndarray
    labels: np.ndarray
    metrics: Metrics
    groups: np.ndarray  # one integer for each image; the group is the independent unit


class Baseline(NamedTuple):
    """The primary metric of a predictor that ignores the images."""

    description: str  # follows "better than"
    metric: float
    secondary_win: str = ""  # another metric in which the model is significantly better


class Weaknesses(NamedTuple):
    sentences: list[str]
    weak: Sequence[str] = ()
    too_few: Sequence[str] = ()  # the classes with under MIN_GROUP_COUNT groups
    rare_and_weak: bool = False  # whether class weights would help


class LabelScores(NamedTuple):
    """The evidence against each image's label."""

    odds: np.ndarray  # over 1 where the model disputes the label
    likely_wrong: np.ndarray  # whether the odds exceed those of an ordinary model error
    reasons: list[str]
    suggestions: list[str] | None = None  # corrected labels, if they are not the predictions


class ReportPanels(NamedTuple):
    tiles: dict[str, str]  # secondary metrics, by title
    title: str  # of the table
    table: Table
    confusion_matrix: np.ndarray | None = None  # counts, by label and prediction
    confused_pairs: Sequence[Sequence[object]] = ()
    scatter_points: np.ndarray | None = None  # (n, 2): true and predicted values


@dataclass(frozen=True)
class Diagnostics:
    """Analyzes held-out outputs. A task subclasses it to say more than these defaults do."""

    task: Evaluator

    calibrated_parameter: ClassVar[str] = "calibration"  # for "the same folds selected the ..."
    editor: ClassVar[str] = "class"  # the label editor of the report: class, tags, number or none
    overlay_legend: ClassVar[str] = ""  # explains a dense task's overlays in the report
    unmeasured_summary: ClassVar[str] = ""  # the verdict where the primary metric is None

    @property
    def metric_title(self) -> str:
        return self.task.metric_names[0].replace("_", " ")

    def format_metric(self, metric: float) -> str:
        return f"{metric:.3f}"

    def format_secondary_metrics(self, metrics: Metrics) -> str:
        name = self.task.metric_names[1]
        return f"{name.replace('_', ' ')} {metrics[name]:.4g}"

    def compute_metrics(
        self, outputs: np.ndarray, labels: np.ndarray, groups: np.ndarray
    ) -> dict[str, Any]:
        """Return the task's metrics, the primary metric's interval, and the group counts."""
        metrics = self.task.compute_metrics(outputs, labels)
        interval = self.compute_interval(EvaluatedSplit(outputs, labels, metrics, groups))
        return {
            **metrics,
            f"{self.task.metric_names[0]}_interval": interval,
            "groups": count_groups(groups),
            "effective_groups": round(count_effective_groups(groups), 2),
        }

    def compute_interval(self, split: EvaluatedSplit) -> list[float] | None:
        """Return the 95% confidence interval of the primary metric."""
        metric = split.metrics[self.task.metric_names[0]]
        variance, quantile = self._compute_jackknife(split) or (1, 1)
        # Even where all folds agree, one more group could be wrong.
        radius = quantile * (variance + count_effective_groups(split.groups) ** -2) ** 0.5
        return [metric - radius, min(metric + radius, 1)]

    def _compute_jackknife(
        self, split: EvaluatedSplit, transform: Callable[[float], float] = float
    ) -> tuple[float, float] | None:
        """Return the variance of transform(primary metric) and its t quantile, given two groups."""
        step = -(-split.outputs.size // _MAX_JACKKNIFE_VALUES)
        outputs, labels, groups = split.outputs[::step], split.labels[::step], split.groups[::step]
        if count_groups(groups) < 2:
            return None
        name = self.task.metric_names[0]
        variance, quantile = compute_jackknife(
            lambda mask: transform(self.task.compute_metrics(outputs[mask], labels[mask])[name]),
            groups,
            _JACKKNIFE_FOLDS,
        )
        # The subsample has more variance only as far as it has fewer groups.
        ratio = count_effective_groups(groups) / count_effective_groups(split.groups)
        return float(variance) * min(ratio, 1), quantile

    def compute_baseline(self, split: EvaluatedSplit) -> Baseline:
        constant = np.broadcast_to(split.outputs.mean(0), split.outputs.shape)
        metric = self.task.compute_metrics(constant, split.labels)[self.task.metric_names[0]]
        return Baseline(f"a constant prediction, which scores {metric:.3f}", metric)

    def find_weaknesses(self, splits: Sequence[EvaluatedSplit]) -> Weaknesses:
        """Pool all held-out splits, since the test split alone may have few images of a class."""
        return Weaknesses([])

    def score_labels(self, outputs: np.ndarray, labels: np.ndarray) -> LabelScores:
        """Rank by error, with even odds at its 90th percentile. No label is declared wrong."""
        errors = self.task.compute_errors(outputs, labels)
        odds = np.square(errors / max(np.quantile(errors, 0.9), 1e-12))
        return LabelScores(odds, np.zeros(len(odds), bool), [f"error {e:.3g}" for e in errors])

    def format_table(self, metrics: Metrics) -> Table:
        return format_metrics_table(metrics)

    def create_panels(self, split: EvaluatedSplit) -> ReportPanels:
        return ReportPanels({}, "Metrics", self.format_table(split.metrics))


@dataclass(frozen=True)
class RegionDiagnostics(Diagnostics):
    """For masks and boxes, which the report can drop but not edit."""

    editor = "none"
    calibrated_parameter = ""
    class_metric: ClassVar[str]  # the key in `per_class` whose mean is the primary metric
    class_columns: ClassVar[dict[str, str]]  # the titles of the table's further columns, by key

    def compute_interval(self, split: EvaluatedSplit) -> list[float] | None:
        return np.clip(super().compute_interval(split) or [], 0, 1).tolist()

    def format_tiles(self, metrics: Metrics) -> dict[str, str]:
        name = self.task.metric_names[1]
        return {name.replace("_", " "): f"{metrics[name]:.3f}"}

    def format_secondary_metrics(self, metrics: Metrics) -> str:
        return ", ".join(f"{title} {value}" for title, value in self.format_tiles(metrics).items())

    def find_weaknesses(self, splits: Sequence[EvaluatedSplit]) -> Weaknesses:
        outputs, labels = (np.concatenate([split[n] for split in splits]) for n in (0, 1))  # type: ignore[misc]
        metrics = self.task.compute_metrics(outputs, labels)
        rows, mean = metrics["per_class"], metrics[self.task.metric_names[0]]
        counts = np.array([row["photos"] for row in rows.values()])
        too_few, sentences = find_small_classes("class", [*rows], counts)
        values = {name: row[self.class_metric] for name, row in rows.items() if name not in too_few}
        if weak := sorted(
            (n for n in values if values[n] < _WEAK_FRACTION * mean), key=values.__getitem__
        ):
            listed = format_list(
                (f"{name} ({values[name]:.3f})" for name in weak), MAX_LISTED_CLASSES
            )
            sentences.insert(0, f"Weakest by {self.class_columns[self.class_metric]}: {listed}.")
        return Weaknesses(sentences, weak, too_few)

    def format_table(self, metrics: Metrics) -> Table:
        return format_class_table("class", metrics, **self.class_columns)

    def create_panels(self, split: EvaluatedSplit) -> ReportPanels:
        return ReportPanels(
            self.format_tiles(split.metrics), "Classes", self.format_table(split.metrics)
        )


def find_small_classes(
    noun: str, classes: Sequence[str], group_counts: np.ndarray
) -> tuple[list[str], list[str]]:
    """Return the classes with too few groups, smallest first, and a sentence if there are any."""
    small = [i for i in group_counts.argsort(kind="stable") if group_counts[i] < MIN_GROUP_COUNT]
    listed = format_list((f"{classes[i]} ({group_counts[i]})" for i in small), 5)
    sentence = f"Too few independent images to evaluate: {listed}."
    if len(small) == len(classes):
        sentence = (
            f"Every {noun} has under {MIN_GROUP_COUNT} independent images, too few to evaluate it."
        )
    return [classes[i] for i in small], [sentence] if small else []


def format_class_table(heading: str, metrics: Metrics, **extra_columns: str) -> Table:
    """Return the report's table of classes by ascending F1. `extra_columns` maps keys to titles."""
    columns = {"precision": "precision", "recall": "recall", "f1": "F1"} | extra_columns
    rows = [(name, row) for name, row in metrics["per_class"].items() if row["photos"]]
    rows.sort(key=lambda pair: pair[1]["f1"])
    return [
        (heading, *columns.values(), "images"),
        *((name, *(f"{row[key]:.3f}" for key in columns), row["photos"]) for name, row in rows),
    ]
