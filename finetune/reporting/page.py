"""Rendering report.html."""

import base64
import hashlib
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from finetune._internal.console import format_command
from finetune.artifacts.label_issues import find_label_issues
from finetune.artifacts.result import TrainingResult
from finetune.artifacts.run_directory import RunDirectory
from finetune.artifacts.scores import LabelledOutputs
from finetune.planning.plan import Plan
from finetune.reporting.assets import ReportAssets
from finetune.reporting.charts import plot_heatmap, plot_history, plot_learning_curve, plot_scatter
from finetune.reporting.matrix_cells import select_matrix_cells
from finetune.reporting.value_range import compute_value_range
from finetune.reporting.verdict import get_evaluated_splits, get_split_title
from finetune.tasks.base import Task

if TYPE_CHECKING:
    import jinja2

_TEMPLATE_DIRECTORY = Path(__file__).parent
_SCRIPTS = ("common", "matrix", "decisions", "labels", "editor", "review")  # in dependency order
_WORST_IMAGE_COUNT = 12
_MAX_TABLE_CLASSES = 16  # a larger confusion matrix is drawn as a heatmap


def render_template(template: str, **values: Any) -> str:
    """Render a template of this package, with every value escaped."""
    return _get_environment().get_template(template).render(values)


@cache
def _get_environment() -> jinja2.Environment:
    """It keeps the compiled templates, which the trials of a sweep share."""
    import jinja2

    loader = jinja2.FileSystemLoader(_TEMPLATE_DIRECTORY)
    environment = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["capitalize_first"] = lambda text: text[:1].upper() + text[1:]
    return environment


def render_report(
    directory: RunDirectory, plan: Plan, assets: ReportAssets, result: TrainingResult
) -> str:
    metrics, task, splits = result.metrics, result.network.task, get_evaluated_splits(result)
    split_name, primary_split = next(iter(splits.items()))
    panels, title = task.diagnostics.create_panels(primary_split), task.diagnostics.metric_title
    history, curve = metrics["history"], result.learning_curve
    plotted = {task.metric_names[0]: title, "loss": "loss"} if len(history) > 1 else {}
    plotted = {"loss": "training loss"} if plotted and task.is_dense else plotted
    matrix, points = panels.confusion_matrix, panels.scatter_points
    held_out, data = result.scores[split_name].select_held_out(task), dict(assets.review)
    if matrix is not None:
        data |= _create_matrix_data(assets, task, held_out)
    if task.diagnostics.editor == "number":
        data["value_range"] = compute_value_range(_list_labels(result))
    script = "\n".join(
        (_TEMPLATE_DIRECTORY / f"scripts/{s}.js").read_text("utf-8") for s in _SCRIPTS
    )
    command, output = ("predict", "maps=maps") if task.is_dense else ("explain", "output=heatmaps")
    return render_template(
        "page.html",
        name=directory.path.name,
        metrics=metrics,
        verdict=metrics["verdict"],
        split_title=get_split_title(metrics, split_name),
        is_pooled=len(splits) > 1,
        task=task,
        legend=task.diagnostics.overlay_legend if result.draw_overlay else "",
        panels=panels,
        assets=assets,
        data=data,
        weights=[branch.backbone.weights.source for branch in result.network.branches],
        plan=plan.describe(),
        heatmap=matrix is not None and len(matrix) > _MAX_TABLE_CLASSES and plot_heatmap(matrix),
        scatter=points is not None and plot_scatter(points),
        learning_curve=curve and plot_learning_curve(curve, title),
        epochs=[
            plot_history(history, key, name, not task.is_dense) for key, name in plotted.items()
        ],
        worst=_select_worst_images(assets, task, held_out),
        explain=format_command(command, f"run={directory.path}", "images=PATH", output),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _list_labels(result: TrainingResult) -> list[str]:
    samples = [sample for scores in result.scores.values() for sample in scores.samples]
    samples += (issue.sample for issue in result.label_issues)
    return [str(sample.target) for sample in samples if sample.target]


def _create_matrix_data(
    assets: ReportAssets, task: Task, held_out: LabelledOutputs
) -> dict[str, Any]:
    """Return the data of matrix.js: the cells with their images' names, and those images."""
    samples, outputs, labels, _ = held_out
    errors = task.compute_errors(outputs, labels)
    cells = select_matrix_cells(samples, labels, task.decode_outputs(outputs), errors)
    selected = [sample for cell in cells for sample in cell.samples]
    urls = assets.create_thumbnails(selected)
    return {
        "cells": [(*cell[:3], [sample.name for sample in cell.samples]) for cell in cells],
        "thumbnails": {sample.name: url for sample, url in zip(selected, urls, strict=True)},
    }


def _select_worst_images(
    assets: ReportAssets, task: Task, held_out: LabelledOutputs
) -> dict[str, Any]:
    """Return the largest errors or, if no prediction is wrong, the least confident ones."""
    samples, outputs, labels, _ = held_out
    is_wrong = task.compute_distances(task.decode_outputs(outputs), labels) != 0
    order = np.argsort(-task.compute_errors(outputs, labels), kind="stable")
    rows = (order[is_wrong[order]] if is_wrong.any() else order)[:_WORST_IMAGE_COUNT]
    samples = [samples[row] for row in rows]
    issues = find_label_issues(task, samples, outputs[rows], labels[rows])
    cards = list(zip(issues, assets.create_previews(samples), strict=True))
    return {"has_errors": is_wrong.any(), "cards": cards}
