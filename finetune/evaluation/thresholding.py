"""Deriving a run that meets a threshold rule, by changing only its head."""

import shutil
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from finetune._internal import files
from finetune.artifacts.keras_archive import read_head, replace_head
from finetune.artifacts.network import Network
from finetune.artifacts.result import TrainingResult
from finetune.artifacts.run_directory import RunDirectory
from finetune.artifacts.saved_run import SavedRun
from finetune.artifacts.saving import save_predictions
from finetune.artifacts.scores import SplitScores, is_file_unchanged, read_scores
from finetune.config.schema import CacheConfig
from finetune.data.fingerprints import Fingerprints
from finetune.errors import FinetuneError
from finetune.evaluation.thresholds import CONFIDENCE, ThresholdRule, count_outcomes, select_cutoff
from finetune.heads.linear import LinearHead
from finetune.inference.mixed_precision import MIN_MARGIN, create_tensorflow_predictor
from finetune.inference.onnx_cache import load_onnx_predictor
from finetune.inference.prediction import run_model
from finetune.inference.predictor import Predictor
from finetune.reporting.assets import read_report_assets
from finetune.reporting.next_step import suggest_prediction
from finetune.reporting.page import render_report
from finetune.reporting.verdict import create_verdict, get_split_title
from finetune.tasks.base import Task
from finetune.tasks.threshold import Threshold

type Scores = Mapping[str, SplitScores]


def apply_threshold(
    run: SavedRun, rule: ThresholdRule, path: Path, cache_config: CacheConfig
) -> None:
    """Write the new run to `path`. `rule` replaces its label's previous rule; others must hold."""
    if not run.task.is_dense:  # whose error is more useful
        rule.validate()
    threshold = run.task.create_threshold(rule.name, rule.is_inverted)
    name = run.task.classes[threshold.output_index]
    rule = rule._replace(other_than=name) if rule.is_inverted else rule._replace(label=name)
    files.check_output(path, inputs=[run.path])
    if not run.directory.scores.exists():
        raise FinetuneError(
            f"{run.path} has no scores.npz, on which a threshold is selected: it is of format 1, "
            "or the file was removed.\nRun its training command again, into a new directory."
        )
    before = read_scores(run.directory.scores, run.task)
    _, outputs, labels, groups = before["val"].select_held_out(run.task)
    margins, is_positive = threshold.compute_margins(outputs), threshold.find_positives(labels)
    cutoff = select_cutoff(rule, margins, is_positive, groups)
    load_predictor = cache(lambda: _load_float32_predictor(run, cache_config))
    for split in [split for split in before if split != "val"]:
        before[split] = _recompute_near_cutoff(
            run, before[split], threshold, cutoff, load_predictor
        )
    shift = cutoff if rule.is_inverted else -cutoff
    task = run.task.reset_threshold(threshold.output_index)
    after = {
        split: replace(scores, outputs=threshold.shift_outputs(scores.outputs, shift))
        for split, scores in before.items()
    }
    previous_rules = map(ThresholdRule.from_json, run.metrics.get("thresholds", ()))
    rules = [rule, *(previous for previous in previous_rules if previous.name != rule.name)]
    for previous in rules[1:]:
        if not previous.is_met(*_find_positives(task, previous, after["val"]), groups):
            raise FinetuneError(
                f"{rule.describe()} would break the rule of {run.path}, {previous.describe()}.\n"
                "Lower the requirement, or start from the run that has no threshold."
            )
    records = [
        {key: value for key, value in active_rule._asdict().items() if value is not None}
        | {"confidence": CONFIDENCE, "chosen_on": "val"}
        | _evaluate_rule(task, active_rule, after)
        | {"before": _evaluate_rule(run.task, active_rule, before)}
        for active_rule in rules
    ]
    head = read_head(run.directory.model)
    head.bias[threshold.output_index] += shift
    result = _create_result(run, replace(run.network, task=task, head=head), after)
    result = replace(result, metrics=result.metrics | {"thresholds": records})
    _write_run(run, result, _update_verdict(result), path)


def apply_false_positive_rate(run: SavedRun, rate: float, path: Path) -> None:
    """Write a copy of an anomaly detector to `path`, with its head rescaled for `rate`."""
    files.check_output(path, inputs=[run.path])
    before = read_scores(run.directory.scores, run.task)
    _, outputs, labels, groups = before["val"].select_held_out(run.task)
    task = run.task.set_false_positive_rate(rate)
    calibration, after = task.calibrate(outputs, labels, False, groups), {}
    for split, scores in before.items():
        _, outputs, labels, _ = scores.attach_labels(task)
        outputs = task.rescale_outputs(outputs, labels, float(calibration.scale))
        after[split] = replace(scores, outputs=outputs)
    result = _create_result(run, run.network.calibrate(calibration), after)
    wrong_count = run.metrics["verdict"]["likely_wrong_labels"]
    _write_run(run, result, create_verdict(result) | {"likely_wrong_labels": wrong_count}, path)


def _load_float32_predictor(run: SavedRun, cache_config: CacheConfig) -> Predictor:
    dtypes = ["float32"] * len(run.metadata.backbones)
    predictor = load_onnx_predictor(run, cache_config, dtypes)
    return predictor or create_tensorflow_predictor(run.network, dtypes)


def _recompute_near_cutoff(
    run: SavedRun,
    scores: SplitScores,
    threshold: Threshold,
    cutoff: float,
    load_predictor: Callable[[], Predictor],
) -> SplitScores:
    """Low-precision outputs were repeated in float32 only near the previous threshold."""
    plan = run.directory.read_plan()
    precisions = {backbone.precision for backbone in plan.backbones} if plan else set()
    min_margin = run.metadata.int8_margin or 0
    if precisions - {"float32", "int8"}:
        min_margin = max(min_margin, MIN_MARGIN)
    is_near = np.abs(threshold.compute_margins(scores.outputs) - cutoff) < min_margin
    near_rows = np.flatnonzero(is_near).tolist()
    rows = [row for row in near_rows if is_file_unchanged(scores.samples[row])]
    if not rows:
        return scores
    outputs, samples = scores.outputs.copy(), [scores.samples[row] for row in rows]
    results = run_model(samples, run.metadata.decoder, load_predictor(), "Repeating in float32")
    for row, result in zip(rows, results, strict=True):
        if not isinstance(result.output, str):
            outputs[row] = result.output
    return replace(scores, outputs=outputs)


def _find_positives(
    task: Task, rule: ThresholdRule, scores: SplitScores
) -> tuple[np.ndarray, np.ndarray]:
    """Return the masks of the predicted and the actual positives among the held-out images."""
    threshold = task.create_threshold(rule.name, rule.is_inverted)
    _, outputs, labels, _ = scores.select_held_out(task)
    return threshold.find_positives(task.decode_outputs(outputs)), threshold.find_positives(labels)


def _evaluate_rule(task: Task, rule: ThresholdRule, scores: Scores) -> dict[str, Any]:
    splits = (name for name in ("val", "test") if name in scores and not scores[name].overlap.all())
    return {split: count_outcomes(*_find_positives(task, rule, scores[split])) for split in splits}


def _create_result(run: SavedRun, network: Network, scores: Scores) -> TrainingResult:
    task = network.task
    metrics = {
        split: scores[split].compute_metrics(task) for split in ("val", "test") if split in scores
    }
    metrics["val"] |= {"chose_threshold": True}
    return TrainingResult(
        network=network,
        scores=scores,
        out_of_fold=run.metrics["out_of_fold"],
        backbone_images=Fingerprints(),
        head_images=Fingerprints(),
        metrics=run.metrics | metrics | {"collapsed_to": None},
        label_issues=(),
        learning_curve=run.metrics["verdict"]["learning_curve"],
    )


def _write_run(run: SavedRun, result: TrainingResult, verdict: dict[str, Any], path: Path) -> None:
    """Write the files that the threshold changes to `path`, and copy the rest."""
    destination, head = RunDirectory(path), result.network.head
    assert isinstance(head, LinearHead)
    verdict = verdict | {"next": suggest_prediction(destination)}
    result = replace(result, metrics=result.metrics | {"verdict": verdict})
    with files.write_output(path) as temporary_path:
        temporary = RunDirectory(temporary_path)
        with files.write_atomically(temporary.model) as model_path:
            replace_head(run.directory.model, model_path, head)
        metadata = replace(run.metadata, task=result.network.task)
        files.write_json(temporary.metadata, metadata.to_json())
        save_predictions(temporary, result)
        plan = run.directory.read_plan()
        if plan and (assets := read_report_assets(run, plan, destination)):
            files.write_text(temporary.report, render_report(destination, plan, assets, result))
        files.write_json(temporary.metrics, result.metrics)
        for file in run.directory.list_files():
            if not (copy := temporary.path / file.name).exists() and copy != temporary.report:
                (shutil.copytree if file.is_dir() else shutil.copyfile)(file, copy)


def _update_verdict(result: TrainingResult) -> dict[str, Any]:
    """A threshold gives up accuracy on purpose, so the verdict states its trade-off instead."""
    metrics, records = result.metrics, result.metrics["thresholds"]
    rules = [ThresholdRule.from_json(record) for record in records]
    findings = [
        _describe_trade_off(rule, get_split_title(metrics, s), record[s], record["before"][s])
        for rule, record in zip(rules, records, strict=True)
        for s in ("test", "val")
        if s in record
    ]
    summary = (
        f"The threshold is set for {', and '.join(rule.describe() for rule in rules)}, which it "
        f"gives on images from the same distribution with {CONFIDENCE:.0%} confidence."
    )
    unchanged = {k: metrics["verdict"][k] for k in ("better_than_baseline", "likely_wrong_labels")}
    return create_verdict(result) | unchanged | {"summary": summary, "findings": findings}


def _describe_trade_off(
    rule: ThresholdRule, split_title: str, after: dict[str, Any], before: dict[str, Any]
) -> str:
    support = after["found"] + after["missed"]
    unmet = [name for name, minimum in rule.minimums.items() if support and after[name] < minimum]
    return (
        f"On the {split_title} images it finds {after['found']:,} of {support:,} for "
        f"{rule.subject} (recall {after['recall']:.3f}, was {before['recall']:.3f}), with "
        f"{after['false_alarms']:,} false positives among the {after['others']:,} negatives "
        f"({after['false_alarm_rate']:.1%}, was {before['false_alarm_rate']:.1%}; "
        f"precision {after['precision']:.3f})."
        + (f" That is under min_{unmet[0]}: raise it for a larger margin." if unmet else "")
    )
