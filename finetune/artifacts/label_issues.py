"""Label issues: the labels that a model disputes on images that it was not trained on."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from finetune._internal.files import open_text_output, write_csv
from finetune.data.index import Sample
from finetune.tasks.base import Task


class LabelIssue(NamedTuple):
    sample: Sample
    predicted: str
    odds: float  # against the label
    likely_wrong: bool
    reason: str
    suggested: str


class LabelQuery(NamedTuple):
    """An unlabeled image that is worth labeling."""

    sample: Sample
    suggested: str


def find_label_issues(
    task: Task, samples: Sequence[Sample], outputs: np.ndarray, labels: np.ndarray
) -> list[LabelIssue]:
    """Return one entry for each sample, in order."""
    if not samples:
        return []
    odds, likely_wrong, reasons, suggestions = task.diagnostics.score_labels(outputs, labels)
    predicted = task.format_predicted_labels(outputs)
    columns = (odds.tolist(), likely_wrong.tolist(), reasons, suggestions or predicted)
    return list(map(LabelIssue, samples, predicted, *columns, strict=False))


def write_label_issues(path: Path, label_issues: Sequence[LabelIssue]) -> None:
    rows = (
        (sample.name, str(sample.target), predicted, round(odds / (1 + odds), 6), reason)
        for sample, predicted, odds, _, reason, _ in label_issues
    )
    with open_text_output(path) as file:
        write_csv(file, [("path", "label", "predicted", "suspicion", "reason")])
        write_csv(file, rows)
