"""The training flow, from a plan and its data set to a saved, evaluated model."""

from contextlib import nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from finetune._internal.console import log
from finetune._internal.tensorflow_setup import use_float32_policy
from finetune.artifacts.result import TrainingResult
from finetune.artifacts.run_directory import RunDirectory
from finetune.artifacts.saving import save_model
from finetune.cache.shards import Cache
from finetune.config.schema import ProfileConfig
from finetune.data.dataset import Dataset
from finetune.inference.onnx_cache import cache_onnx_head
from finetune.planning.plan import Plan
from finetune.tasks import Task
from finetune.tasks.dense import DenseTask
from finetune.training.backbone_selection import select_backbones
from finetune.training.dense.trainer import train_dense_model
from finetune.training.evaluation import evaluate_model
from finetune.training.features import FeatureStore, PooledFeatures
from finetune.training.linear_probe import fit_linear_probe
from finetune.training.options import KerasOptions
from finetune.training.prior import find_prior
from finetune.training.profiling import Profiler
from finetune.training.traces import summarize_profiles
from finetune.training.validation import select_history_metrics, select_scalars

if TYPE_CHECKING:
    from finetune.training.objective import KerasObjective


def train_model(
    plan: Plan,
    task: Task,
    dataset: Dataset,
    run_directory: RunDirectory,
    cache: Cache,
    profile: ProfileConfig,
    options: KerasOptions,
    start_time: float,
) -> TrainingResult | None:
    """Train, evaluate and save the model that `plan` describes.

    `start_time` is the `time.perf_counter()` at which the job began; `time_limit` counts from it.
    A worker other than the chief only trains, and returns None.
    """
    output_directory = run_directory.path if run_directory.writable else cache.scratch
    profiler = Profiler(profile, output_directory / "tensorboard", start_time)
    prior = find_prior(plan, task, dataset)
    store = FeatureStore(plan, dataset.image_cache, cache, profiler, prior, options.strategy)
    if isinstance(task, DenseTask):
        plan, result = train_dense_model(task, dataset, store, run_directory, options)
        if not run_directory.writable:
            return None
        with profiler.time_phase("saving"):
            save_model(run_directory, plan, dataset, result)
            cache_onnx_head(result.network, run_directory, cache)
        return replace(result, metrics=result.metrics | _summarize_timings(plan, profiler, dataset))
    needs_objective = plan.is_fine_tuned or bool(options.metrics)

    with use_float32_policy() if plan.needs_tensorflow or needs_objective else nullcontext():
        objective = _create_objective(task, options, store) if needs_objective else None
        with profiler.time_phase("start-up and photos"):
            branches = [store.load_branch(index) for index in range(len(plan.backbones))]
        if plan.is_fine_tuned:
            store = store.cache_prefix(branches[0].backbone, dataset)
        features = PooledFeatures(branches, store)
        if plan.upgrades:
            features = select_backbones(task, dataset, features)
            run_directory.write_plan(plan := features.store.plan)
        probe = fit_linear_probe(plan, task, dataset, features) if plan.stages[0].solve else None
        if features.store.plan is not plan:  # the probe has rejected int8
            run_directory.write_plan(plan := features.store.plan)
        if (model := probe) is None or plan.is_fine_tuned:
            from finetune.training.stages import run_stages

            assert objective
            model = run_stages(task, dataset, features, probe, run_directory, options, objective)
        if not run_directory.writable:
            return None
        with profiler.time_phase("evaluation"):
            result = evaluate_model(plan, dataset, model, probe)
        with profiler.time_phase("saving"):
            save_model(run_directory, plan, dataset, result)

        history = model.history or _record_probe_history(plan, result, profiler, objective)
        if options.callbacks and not any("loss" in row for row in history["history"]):
            from finetune.training.user_callbacks import report_single_epoch

            logs = {k: v for k, v in history["history"][-1].items() if k.startswith("val_")}
            report_single_epoch(options.callbacks, result.network.build_model(plan.geometry), logs)
        timings = _summarize_timings(plan, profiler, dataset)
        return replace(result, metrics=result.metrics | history | timings)


def _create_objective(task: Task, options: KerasOptions, store: FeatureStore) -> KerasObjective:
    from finetune.training.objective import KerasObjective

    return KerasObjective(task, options, store.strategy.num_replicas_in_sync > 1)


def _record_probe_history(
    plan: Plan, result: TrainingResult, profiler: Profiler, objective: KerasObjective | None
) -> dict[str, Any]:
    """A recipe without fine-tuning has a history of one row."""
    task = result.network.task
    metrics: dict[str, Any] = select_history_metrics(task, result.metrics["val"])
    if objective and objective.has_custom_functions:
        val = result.scores["val"].attach_labels(task)
        metrics = objective.evaluate(*objective.space.invert(val.labels, val.outputs)) | metrics
    profiler.write_scalars(select_scalars(metrics), 1)
    epoch = {"stage": plan.stages[-1].name, "epoch": 1}
    return {"kept": epoch | {"chosen_by_validation": False}, "history": [epoch | metrics]}


def _summarize_timings(plan: Plan, profiler: Profiler, dataset: Dataset) -> dict[str, Any]:
    summaries = summarize_profiles(profiler, dataset.image_cache.is_uncached)
    for summary in summaries:
        log.info(summary)
    return {
        "recipe": plan.recipe,
        "precision": plan.backbones[0].precision,
        "profile": summaries,
        "timings": profiler.summarize_timings(),
    }
