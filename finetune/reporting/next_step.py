"""The one action after a run that is most likely to improve it."""

from typing import Any, TypedDict

from finetune._internal.console import format_command
from finetune.artifacts.result import TrainingResult
from finetune.artifacts.run_directory import RunDirectory
from finetune.config.overrides import read_overrides
from finetune.data.readers.labeled import IN_MEMORY_SOURCE
from finetune.planning.plan import Plan
from finetune.reporting.verdict import has_fine_tuning_degraded

_MIN_WRONG_FRACTION, _MIN_WRONG_COUNT = 0.015, 3  # of wrong labels, for a review to be worthwhile
_SUFFICIENT_METRIC = 0.95  # above this, a slower plan has little to gain
_PLAN_SETTINGS = ("model", "recipe", "train", "augment", "time_limit")


class NextStep(TypedDict):
    why: str
    command: str


def format_retrain_command(directory: RunDirectory, plan: Plan, key: str, value: object) -> str:
    """Return the run's command with one more override, as Python if only that can repeat it."""
    overrides = read_overrides(directory.config)
    if overrides.get("data.name") == IN_MEMORY_SOURCE or plan.python_objects:
        return f"finetune.train(..., overrides=[..., {f'{key}={value}'!r}])"
    return format_command(*(f"{k}={v}" for k, v in (overrides | {key: str(value)}).items()))


def suggest_prediction(directory: RunDirectory) -> NextStep:
    command = format_command("predict", f"run={directory.path}", "images=PATH")
    return NextStep(why="try the model on new images", command=command)


def choose_next_step(
    directory: RunDirectory, plan: Plan, result: TrainingResult, verdict: dict[str, Any]
) -> NextStep:
    """Return the most urgent step that applies."""
    metrics, overrides = result.metrics, read_overrides(directory.config)

    def suggest_retraining(reason: str, key: str, value: object) -> NextStep:
        return NextStep(why=reason, command=format_retrain_command(directory, plan, key, value))

    has_degraded = has_fine_tuning_degraded(result.network.task, metrics)
    if has_degraded and "optimizer" not in plan.python_objects:
        learning_rate = [stage.lr for stage in plan.stages if not stage.solve][-1] / 10
        return suggest_retraining("lower the learning rate", "train.lr", f"{learning_rate:.2g}")
    is_useful, wrong_count = verdict["better_than_baseline"], verdict["likely_wrong_labels"]
    is_imbalanced = verdict["rare_and_weak"] and not plan.balanced
    is_noisy = wrong_count >= max(_MIN_WRONG_COUNT, _MIN_WRONG_FRACTION * len(result.label_issues))
    has_failed = not is_useful and not is_imbalanced
    if has_failed and not wrong_count and overrides.get("data.name") != IN_MEMORY_SOURCE:
        args = (
            f"{k}={v}" for k, v in overrides.items() if k.startswith(("data.", "task", "cache."))
        )
        reason = "check that the images and their labels belong together"
        return NextStep(why=reason, command=format_command("inspect", *args))
    if is_noisy and result.network.task.diagnostics.editor == "none":
        reason = "correct the annotation files of the report's label issues, and train again"
        return suggest_retraining(reason, "task", plan.task)
    if has_failed or (is_useful and is_noisy):
        reason = "review the report's label issues, and save corrections.csv in the run directory"
        return suggest_retraining(reason, "data.corrections", directory.corrections)
    if is_imbalanced:
        return suggest_retraining("upweight the rare classes", "data.class_weights", "balanced")
    if metrics["head"].get("in_bursts") and not metrics.get("test", {}).get("photos"):
        command = format_command("evaluate", f"run={directory.path}", "data.path=PATH")
        return NextStep(why="test on images from another day or location", command=command)
    is_custom = any(key.startswith(_PLAN_SETTINGS) for key in overrides) or plan.python_objects
    can_improve = verdict["figure"] is not None and verdict["figure"] < _SUFFICIENT_METRIC
    if can_improve and not is_custom and overrides.get("preset") != "best":
        preset = "good" if overrides.get("preset") == "quick" else "best"
        return suggest_retraining("try stronger backbones, which take longer", "preset", preset)
    return suggest_prediction(directory)
