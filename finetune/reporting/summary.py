"""The end of a run's terminal output: the verdict and the next command."""

from typing import Any

from finetune._internal.console import log
from finetune.artifacts.saved_run import SavedRun
from finetune.errors import FinetuneError
from finetune.reporting.next_step import suggest_prediction
from finetune.reporting.verdict import format_metric_lines, list_caveats


def get_saved_verdict(run: SavedRun) -> dict[str, Any]:
    """Return the stored verdict. Format 1 has none, so a partial one is built from its metrics."""
    return run.metrics.get("verdict") or {
        "summary": "",
        "figures": format_metric_lines(run.task, run.metrics),
        "caveats": list_caveats(run.task, run.metrics),
        "findings": [],
        "next": suggest_prediction(run.directory),
    }


def print_summary(run: SavedRun) -> None:
    """Log the verdict. A model that collapsed to one prediction is an error."""
    verdict = get_saved_verdict(run)
    if verdict["summary"]:
        log.info(f"\nVerdict: {verdict['summary']}")
    for line in (*verdict["figures"], *verdict["caveats"], *verdict["findings"]):
        log.info(line)
    if (label := run.metrics["collapsed_to"]) is not None:
        raise FinetuneError(
            f'the model in {run.path} predicts "{label}" for every image.\n'
            "Check the labels with the inspect command. Try a lower train.lr or, for unbalanced "
            "classes, data.class_weights=balanced."
        )
    log.info(f"Next step: {verdict['next']['why']}.")
    if run.directory.unlabelled.exists():
        log.info(f"Predictions for the unlabelled images: {run.directory.unlabelled}")
    log.info(f"Report: {run.directory.report}")
    log.info(f"Next:   {verdict['next']['command']}")
