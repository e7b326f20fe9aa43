"""The verdict: how far a model can be trusted, in a few sentences."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from finetune.artifacts.result import TrainingResult
from finetune.tasks.base import Task
from finetune.tasks.diagnostics import MIN_GROUP_COUNT, EvaluatedSplit
from finetune.tasks.intervals import is_clearly_worse
from finetune.tasks.metrics import Metrics

_MIN_USEFUL_GAIN = 0.01  # in the primary metric


def get_evaluated_splits(result: TrainingResult) -> dict[str, EvaluatedSplit]:
    """Return the splits that have held-out images, the primary one first."""
    splits: dict[str, EvaluatedSplit] = {}
    metrics = result.metrics
    for split in ("test", "val") if _is_test_primary(metrics) else ("val", "test"):
        if split in metrics and metrics[split]["photos"]:
            _, outputs, labels, groups = result.scores[split].select_held_out(result.network.task)
            splits[split] = EvaluatedSplit(outputs, labels, metrics[split], groups)
    return splits


def _get_split_metrics(metrics: Metrics, split: str) -> Metrics:
    """Return the metrics without the overlap, which older runs nested in `without_overlap`."""
    stored = metrics.get(split, {"photos": 0})
    if "without_overlap" in stored:
        return stored["without_overlap"] | {"with_overlap": stored}
    return stored


def _get_group_count(metrics: Metrics, split: str) -> float:
    split_metrics = _get_split_metrics(metrics, split)
    return float(split_metrics.get("effective_groups") or split_metrics["photos"])


def _is_test_primary(metrics: Metrics) -> bool:
    """The test split gives the run's metric, unless it has too few groups and `val` has more."""
    test_count, val_count = _get_group_count(metrics, "test"), _get_group_count(metrics, "val")
    # The first entry is the primary metric, which a split of one class may lack.
    has_test, has_val = (
        next(iter(_get_split_metrics(metrics, s).values())) is not None for s in ("test", "val")
    )
    return test_count >= min(MIN_GROUP_COUNT, val_count) and (has_test or not has_val)


def get_split_title(metrics: Metrics, split: str) -> str:
    if split == "test":
        return "test"
    return "out-of-fold" if metrics.get("out_of_fold") else "validation"


def create_verdict(result: TrainingResult) -> dict[str, Any]:
    """Return the `verdict` of metrics.json, without its `next` step."""
    task, metrics, splits = result.network.task, result.metrics, get_evaluated_splits(result)
    split_name, split = next(iter(splits.items()))
    baseline, title = task.diagnostics.compute_baseline(split), task.diagnostics.metric_title
    weaknesses = task.diagnostics.find_weaknesses([*splits.values()])
    metric, interval = (split.metrics[task.metric_names[0] + end] for end in ("", "_interval"))
    is_better = metric is not None and interval[0] > baseline.metric
    if metric is None:
        summary = task.diagnostics.unmeasured_summary
    elif is_better:
        summary = f"The model is clearly better than {baseline.description}."
    elif baseline.secondary_win:
        summary = (
            f"In {title} the model is no better than {baseline.description}, "
            f"but it is better in {baseline.secondary_win}."
        )
    elif metric > baseline.metric:
        summary = (
            f"The model may be no better than {baseline.description}: the gap is not significant."
        )
    else:
        summary = f"The model is no better than {baseline.description}. Do not use it."
    is_useful = is_better or metric is None or bool(baseline.secondary_win)
    gain = estimate_gain_from_doubling(result.learning_curve)
    findings = [*weaknesses.sentences]
    if len(splits) > 1 and weaknesses.sentences:
        sizes = (f"{len(s.labels):,} {get_split_title(metrics, n)}" for n, s in splits.items())
        scope = f"This counts the {' and '.join(sizes)} images together."
        findings = [" ".join([*weaknesses.sentences, scope])]
    if not task.is_dense:
        findings.append(_describe_gain(title, gain, is_useful))
    if wrong_count := sum(issue.likely_wrong for issue in result.label_issues):
        findings.append(
            f"{wrong_count:,} of {len(result.label_issues):,} labels "
            f"{'outside the test split ' if 'test' in metrics else ''}"
            f"{'are' if wrong_count > 1 else 'is'} likely wrong; suspects.csv ranks them all."
        )
    return {
        "summary": summary,
        "figures": format_metric_lines(task, metrics),
        "caveats": list_caveats(task, metrics),
        "findings": findings,
        "part": split_name,
        "figure": metric,
        "interval": interval,
        "baseline": baseline.metric,
        "better_than_baseline": is_useful,
        "weak": list(weaknesses.weak),
        "too_few": list(weaknesses.too_few),
        "rare_and_weak": weaknesses.rare_and_weak,
        "likely_wrong_labels": wrong_count,
        "learning_curve": result.learning_curve,
        "gain_from_doubling": gain,
    }


def estimate_gain_from_doubling(curve: Sequence[dict[str, float]]) -> float | None:
    """Fit 1 - metric = a * images**b to the curve's last three points, and double the images."""
    if not curve:
        return None
    sizes, errors = np.array([(point["photos"], 1 - point["figure"]) for point in curve[-3:]]).T
    exponent = np.polyfit(np.log(sizes), np.log(errors + 0.5 / sizes[-1]), 1)[0]
    return round(float(errors[-1] * (1 - 2 ** min(exponent, 0))), 4)


def _describe_gain(metric_title: str, gain: float | None, is_useful: bool) -> str:
    if gain is None:
        return "Whether more images would help is not known: this run has no learning curve."
    if gain < _MIN_USEFUL_GAIN and not is_useful:
        return "So far, more images have made no difference."
    if gain < _MIN_USEFUL_GAIN:
        estimate = f"twice as many would add under {_MIN_USEFUL_GAIN} to the {metric_title}"
        return f"More images like these would help little: {estimate}."
    estimate = f"twice as many may add about {gain:.2f} to the {metric_title}"
    return f"More images {'would' if is_useful else 'may'} help: {estimate}."


def format_metric_lines(task: Task, metrics: Metrics) -> list[str]:
    lines = []
    for split in (split for split in ("test", "val") if split in metrics):
        title = get_split_title(metrics, split).capitalize()
        lines += describe_metrics(task, title, _get_split_metrics(metrics, split))
    return lines


def describe_metrics(task: Task, title: str, metrics: Metrics) -> list[str]:
    """Return one line for a split, and a second if it overlaps the training images."""
    lines = [f"{title} {task.format_summary(metrics) if metrics['photos'] else 'metrics: none'}"]
    if (total := metrics.get("with_overlap")) and (count := total["photos"] - metrics["photos"]):
        summary = task.format_summary(total)
        lines.append(f"  with the {count:,} images that overlap training: {summary}")
    return lines


def list_caveats(task: Task, metrics: Metrics) -> list[str]:
    """Return the limits of the metrics, from only the keys that every format's metrics.json has."""
    best, head = metrics["kept"], metrics.get("head", {})
    is_out_of_fold = metrics.get("out_of_fold")
    selected = [
        *(["pooling"] if head and is_out_of_fold else []),
        *(["epoch"] if best["chosen_by_validation"] else []),
        task.diagnostics.calibrated_parameter,
        *(["required threshold"] if "thresholds" in metrics else []),
    ]
    listed = " and ".join(filter(None, [", ".join(selected[:-1]), selected[-1]]))
    method, data = ("Cross-validation", "folds") if is_out_of_fold else ("Validation", "images")
    title = task.diagnostics.metric_title
    bias = f"{method} {title} is slightly optimistic: the same {data} selected the {listed}."
    if not listed or metrics["val"].get(task.metric_names[0]) is None:
        bias = ""
    if _is_test_primary(metrics):
        is_measured = _get_split_metrics(metrics, "test")[task.metric_names[0]] is not None
        caveats = [f"Rely on the test {title if is_measured else 'metrics'}. {bias}"]
    elif "test" not in metrics:
        caveats = [f"There is no test split. {bias}"]
    elif metrics["test"]["photos"]:
        caveats = [f"The test split is too small to rely on. {bias}"]
    else:
        caveats = [f"Every test image duplicates a training image or shares its group. {bias}"]
    caveats[0] = caveats[0].strip()
    if sequence_images := head.get("in_bursts"):
        caveats.append(
            f"{sequence_images:,} training images appear to come in sequences of one scene. "
            "Cross-validation leaves each sequence out whole, but images from another day or "
            "location may score lower: test on such images, or name each image's session with "
            "data.group."
        )
    if has_fine_tuning_degraded(task, metrics):
        last = _get_last_epoch(metrics)[f"val_{task.metric_names[0]}"]
        caveats.append(
            f"Fine-tuning reduced the validation {title} to {last:.3f}, so the best checkpoint is "
            f"epoch {best['epoch']} of the {best['stage']} stage. Try a lower train.lr."
        )
    return caveats


def has_fine_tuning_degraded(task: Task, metrics: Metrics) -> bool:
    """Only fine-tuning that the user requested counts: the refine recipe is a trial by design."""
    if task.is_dense:  # it is validated only at the end
        return False
    name, history = f"val_{task.metric_names[0]}", metrics["history"]
    is_last_kept = all(metrics["kept"][key] == history[-1][key] for key in ("stage", "epoch"))
    last, highest = _get_last_epoch(metrics)[name], max(row[name] for row in history)
    has_degraded = is_clearly_worse(last, highest, _get_group_count(metrics, "val"))
    return has_degraded and not is_last_kept and metrics["recipe"] != "refine"


def _get_last_epoch(metrics: Metrics) -> Metrics:
    """Return the history's last row of fine-tuning, if it has any."""
    history = metrics["history"]
    return next((row for row in reversed(history) if "loss" in row), history[-1])
