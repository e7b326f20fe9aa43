"""A paired significance test of two runs on the same images."""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from finetune._internal.console import format_size, format_table
from finetune.artifacts.saved_run import SavedRun
from finetune.artifacts.scores import LabelledOutputs
from finetune.errors import FinetuneError, format_list
from finetune.evaluation.pairing import Pairing, match_classes
from finetune.tasks.base import Task
from finetune.tasks.intervals import compute_jackknife, count_effective_groups, count_groups
from finetune.tasks.metrics import Metrics, Table

ROLES = ("run", "against")
_FOLD_COUNT_RANGE = (10, 200)  # of the jackknife
_MAX_JACKKNIFE_VALUES = 4e6  # the outputs that all folds may read, if that leaves enough folds
_MIN_LOSS_RATIO, _MIN_LOSS_GAP = 1.3, 0.05  # more than another seed changes the loss
_MAX_ROWS = 8
_EXCLUSION_REASONS = {
    "learned_from": "that a run was trained on, or on a duplicate or the group of",
    "unreadable": "that cannot be read",
    "unshared_class": "of classes that only one run has",
    "other_label": "that the runs label differently, since either label may be the wrong one",
}


class AlignedRun(NamedTuple):
    """A run's task and outputs, restricted to the classes that both runs have."""

    task: Task
    scored: LabelledOutputs

    def format_prediction(self, row: int) -> object:
        return self.task.format_output(self.scored.outputs[row])


def find_shared_outputs(runs: Sequence[SavedRun]) -> dict[str, str]:
    """Map the first run's classes to the second's. Runs with none in common are an error."""
    first, second = runs
    shared = match_classes(first.task, second.task)
    is_comparable = shared and (not first.task.is_dense or first.classes == second.classes)
    if first.task.name != second.task.name or not is_comparable:
        raise FinetuneError(
            f"{first.path} has {first.task.describe()}, and {second.path} has "
            f"{second.task.describe()}.\nCompare runs of one task that have labels in common."
        )
    return shared


def compare_runs(
    runs: Sequence[SavedRun],
    shared: dict[str, str],
    pairing: Pairing,
    measure_throughput: Callable[[Any], float],
) -> dict[str, Any]:
    """Return the JSON of `compare`. A difference is the first run's metric minus the second's.

    `shared` comes from `find_shared_outputs`, and `measure_throughput(run)` is images per second.
    """
    aligned, excluded_counts = _align_runs(runs, pairing, shared)
    metrics = [task.compute_metrics(scored.outputs, scored.labels) for task, scored in aligned]
    keys, differences = [*runs[0].task.metric_names, "loss"], {}
    if metrics[0][keys[0]] is None:
        raise FinetuneError(
            f"the {pairing.description} are all of one class, and have no {keys[0]}.\n"
            "Set data.path=PATH to images of both classes."
        )
    for key, radius in zip(keys, _compute_interval_radii(aligned, keys).tolist(), strict=True):
        gap = metrics[0][key] - metrics[1][key]
        differences[key] = {"difference": gap, "interval": [gap - radius, gap + radius]}
    verdict, deciding_metric = _decide_verdict(keys[0], differences, [m["loss"] for m in metrics])
    return {
        "verdict": verdict,
        "significant": deciding_metric is not None,
        "decided_by": deciding_metric,
        "metric": keys[0],
        **differences[keys[0]],
        "photos": metrics[0]["photos"],
        "groups": count_groups(aligned[0].scored.groups),
        "part": pairing.split,
        "scored_on": pairing.description,
        "left_out": {reason: count for reason, count in excluded_counts.items() if count},
        **{
            role: {
                "path": str(run.path),
                "model": run.metadata.to_json()["model"],
                "bytes": run.directory.model.stat().st_size,
                "photos_per_second": round(measure_throughput(run), 1),
                "own_labels": [name for name in run.classes if name not in names],
                **{key: run_metrics[key] for key in keys},
            }
            for role, run, run_metrics, names in zip(
                ROLES, runs, metrics, (shared, {*shared.values()}), strict=True
            )
        },
        "differences": differences,
        "changed_classes": _list_changed_classes(metrics, shared),
        "changed_photos": _list_changed_images(aligned),
    }


def _align_runs(
    runs: Sequence[SavedRun], pairing: Pairing, shared: dict[str, str]
) -> tuple[list[AlignedRun], dict[str, int]]:
    """Keep the images whose target both runs know and agree on, in the first run's spelling."""
    renames = [{name: name for name in shared}, {other: name for name, other in shared.items()}]
    first, second = (
        [sample.target and run.task.rename_target(sample.target, names) for sample in samples]
        for run, names, samples in zip(runs, renames, pairing.samples, strict=True)
    )
    is_known = np.array([None not in pair for pair in zip(first, second, strict=True)])
    is_kept = is_known & [a == b for a, b in zip(first, second, strict=True)]
    if is_kept.sum() < 2:
        raise FinetuneError(
            f"of {len(is_kept):,} {pairing.description}, {is_kept.sum()} have the same label in "
            "both.\nSet data.path=PATH to images with labels that both runs know."
        )
    targets, aligned = [target for target in compress(first, is_kept) if target], []
    for run, names, samples, outputs in zip(runs, renames, *pairing[:2], strict=True):
        outputs = outputs if is_kept.all() else outputs[is_kept]
        task, outputs = run.task.select_outputs(outputs, names)
        samples, labels = [*compress(samples, is_kept)], task.encode_targets(targets)
        scored = LabelledOutputs(samples, outputs, labels, pairing.groups[is_kept])
        aligned.append(AlignedRun(task, scored))
    return aligned, pairing.excluded_counts | {
        "unshared_class": int((~is_known).sum()),
        "other_label": int((is_known & ~is_kept).sum()),
    }


def _compute_interval_radii(aligned: Sequence[AlignedRun], keys: Sequence[str]) -> np.ndarray:
    """Return half the 95% interval of each difference, by a jackknife over whole groups."""
    (first_task, first), (second_task, second) = aligned
    if first_task == second_task and np.array_equal(first.outputs, second.outputs):
        return np.zeros(len(keys))
    if count_groups(first.groups) < 2:
        raise FinetuneError(
            f"the {len(first.groups):,} images are all of one group, so a difference cannot be "
            "told from chance.\nSet data.path=PATH to images of several groups."
        )

    def compute_gaps(mask: np.ndarray) -> list[float]:
        a, b = (task.compute_metrics(s.outputs[mask], s.labels[mask]) for task, s in aligned)
        return [(a[key] or 0) - (b[key] or 0) for key in keys]  # a fold may lack a class

    max_folds = int(np.clip(_MAX_JACKKNIFE_VALUES / first.outputs.size, *_FOLD_COUNT_RANGE))
    variances, quantile = compute_jackknife(compute_gaps, first.groups, max_folds)
    # Add one pseudo-disagreement, or three groups that change one way would be significant.
    variances[0] += 1 / count_effective_groups(first.groups) ** 2
    return quantile * np.sqrt(variances)


def _decide_verdict(
    metric: str, differences: Metrics, losses: Sequence[float]
) -> tuple[str, str | None]:
    """A much higher loss decides if the primary metric is not significant but has the same sign."""

    def get_significant_sign(key: str) -> int:
        low, high = differences[key]["interval"]
        return (low > 0) - (high < 0)

    verdicts, (low_loss, high_loss) = {1: "better", -1: "worse"}, sorted(losses)
    if sign := get_significant_sign(metric):
        return verdicts[sign], metric
    is_large = high_loss > max(_MIN_LOSS_RATIO * low_loss, low_loss + _MIN_LOSS_GAP)
    if is_large and (sign := -get_significant_sign("loss")) * differences[metric]["difference"] > 0:
        return verdicts[sign], "loss"
    is_same = not any(end for entry in differences.values() for end in entry["interval"])
    return "same" if is_same else "no clear difference", None


def _list_changed_classes(
    metrics: Sequence[Metrics], shared: dict[str, str]
) -> list[dict[str, Any]]:
    """Return the classes whose F1 differs, the largest difference first."""
    first, second = (run_metrics.get("per_class", {}) for run_metrics in metrics)
    rows = [
        {"name": name, "photos": first[name]["photos"], "difference": gap}
        | {
            role: {key: per_class[name][key] for key in ("precision", "recall", "f1")}
            for role, per_class in zip(ROLES, (first, second), strict=True)
        }
        for name in shared
        if name in first and (gap := first[name]["f1"] - second[name]["f1"])
    ]
    return sorted(rows, key=lambda row: -abs(row["difference"]))


def _list_changed_images(aligned: Sequence[AlignedRun]) -> list[dict[str, Any]]:
    """Return the images whose predictions differ, starting where the first run is worse."""
    task, (samples, _, labels, _) = aligned[0]
    first, second = (run.task.decode_outputs(run.scored.outputs) for run in aligned)
    changed_rows = np.flatnonzero(task.find_changes(first, second)).tolist()
    gains = task.compute_distances(second, labels) - task.compute_distances(first, labels)
    return [
        {
            "path": samples[i].name,
            "label": str(samples[i].target),
            "run": aligned[0].format_prediction(i),
            "against": aligned[1].format_prediction(i),
            "change": "better" if gains[i] > 0 else "worse" if gains[i] else "neither",
        }
        for i in sorted(changed_rows, key=lambda i: gains[i])
    ]


def format_comparison(comparison: dict[str, Any]) -> str:
    """Format the result of `compare_runs` for the terminal."""
    runs, image_count = [comparison[role] for role in ROLES], comparison["photos"]
    rows: Table = [("", *ROLES, "difference", "95% interval")]
    for key, entry in comparison["differences"].items():
        values = (f"{run[key]:.4g}" if abs(run[key]) >= 10 else f"{run[key]:.3f}" for run in runs)
        interval = "{:+.3f} to {:+.3f}".format(*entry["interval"])
        rows.append((key.replace("_", " "), *values, f"{entry['difference']:+.3f}", interval))
    rows.append(("model", *(run["model"] for run in runs), "", ""))
    rows.append(("size", *(format_size(run["bytes"]) for run in runs), "", ""))
    rows.append(("images/s", *(f"{run['photos_per_second']:,.0f}" for run in runs), "", ""))
    groups = f", in {comparison['groups']:,} groups" * (comparison["groups"] < image_count)
    lines = [
        _format_verdict(comparison),
        f"Evaluated on {image_count:,} {comparison['scored_on']}{groups}.",
        *(f"Excluded: {n:,} {_EXCLUSION_REASONS[k]}." for k, n in comparison["left_out"].items()),
        *(f"Only {r['path']} has {format_list(r['own_labels'])}." for r in runs if r["own_labels"]),
        f"\n{format_table(rows)}",
    ]
    if classes := comparison["changed_classes"][:_MAX_ROWS]:
        rows = [(c["name"], *(f"{c[r]['f1']:.3f}" for r in ROLES), c["photos"]) for c in classes]
        lines += ["", format_table([("F1 changed most in", *ROLES, "images"), *rows])]
    if images := comparison["changed_photos"]:
        changes, columns = [image["change"] for image in images], ("path", "label", *ROLES)
        lines += [
            f"\n{len(images):,} predictions changed: the run is better on "
            f"{changes.count('better'):,} images, and worse on {changes.count('worse'):,}.",
            format_table([columns, *([row[key] for key in columns] for row in images[:_MAX_ROWS])]),
        ]
    return "\n".join(lines)


def _format_verdict(comparison: dict[str, Any]) -> str:
    run, against = (comparison[role]["path"] for role in ROLES)
    gap = f"the gap in {comparison['metric'].replace('_', ' ')}"
    if comparison["verdict"] == "same":
        return f"No difference: {run} and {against} make the same predictions."
    if not comparison["significant"]:
        return f"No clear difference between {run} and {against}: {gap} is not significant."
    verdict = f"{run} is {comparison['verdict']} than {against}"
    if comparison["decided_by"] == "loss":
        return f"{verdict}: {gap} is not significant, but the gap in the loss is."
    return f"{verdict}: {gap} is statistically significant."
