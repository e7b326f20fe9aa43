"""One training job: read the labels, resolve the plan, prepare the dataset, train and report."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from finetune._internal.console import format_command, log
from finetune._internal.files import write_json, write_text
from finetune._internal.tensorflow_setup import (
    get_cluster_config,
    is_chief,
    join_cluster,
    load_tensorflow_in_background,
)
from finetune.api.run import Run
from finetune.artifacts.label_issues import write_label_issues
from finetune.artifacts.result import TrainingResult
from finetune.artifacts.run_directory import RunDirectory
from finetune.artifacts.saving import save_predictions
from finetune.cache.shards import Cache
from finetune.config.schema import Config
from finetune.data.dataset import Dataset, check_validation, describe_skipped_files, open_dataset
from finetune.data.fingerprints import Fingerprints
from finetune.data.images.decode import Decoder
from finetune.data.index import Index, get_targets
from finetune.data.readers.labeled import is_demo
from finetune.data.readers.pixel_range import convert_training_arrays
from finetune.data.readers.sources import read_source
from finetune.errors import FinetuneError, format_list
from finetune.planning.hardware import detect_hardware
from finetune.planning.plan import DataSummary, Plan
from finetune.planning.resolve import check_hardware, get_explicit_task, resolve_plan
from finetune.reporting.assets import collect_assets
from finetune.reporting.next_step import choose_next_step
from finetune.reporting.page import render_report
from finetune.reporting.summary import print_summary
from finetune.reporting.tracking import import_mlflow, log_to_mlflow
from finetune.reporting.verdict import create_verdict
from finetune.tasks import TASKS, Task
from finetune.tasks.inference import resolve_task
from finetune.training.backbones import (
    load_previous_run,
    plan_explicit_backbone,
    plan_prior_backbones,
)
from finetune.training.options import KerasOptions
from finetune.training.prior import find_prior
from finetune.training.trainer import train_model


def run_job(
    config: Config,
    path: Path,
    is_new_directory: bool = False,
    data: Any = None,
    options: KerasOptions | None = None,
) -> Run | None:
    """Train into a run directory, or continue the run that it holds.

    Args:
        config: The settings.
        path: The run directory.
        is_new_directory: Add a suffix to `path` if it exists.
        data: In-memory data from Python, in place of `config.data.path`.
        options: The caller's Keras objects.

    Returns:
        The finished run, or None on a worker other than the chief.
    """
    start_time, options = time.perf_counter(), options or KerasOptions()
    directory = RunDirectory(path, is_chief())
    if config.tracker:
        import_mlflow()  # a missing extra must not show only after training
    with Cache(config.cache) as cache:
        task, index, summary = read_labels(config, cache, data)
        plan = _get_plan(config, summary, None if is_new_directory else directory, options)
        log.info(plan.describe())
        for backbone in plan.candidates if plan.pretrained and not directory.finished else ():
            if backbone.checkpoint:
                backbone.checkpoint.fetch_shards()  # Download now, to fail before any other work.
        if is_new_directory and directory.writable and not get_cluster_config():
            directory = RunDirectory.create_unique(path)
        with _suggest_resume_on_interrupt(directory), directory.acquire_lock(config, plan):
            with load_tensorflow_in_background() if plan.needs_tensorflow else nullcontext():
                dataset = prepare_dataset(config, plan, task, index, cache, directory)
            directory.record_inputs(dataset, plan)
            if directory.finished:
                log.info("This run is already finished.")
            else:
                if result := train_model(
                    plan, task, dataset, directory, cache, config.profile, options, start_time
                ):
                    plan = directory.read_plan() or plan  # with the backbones that it selected
                    _save_results(directory, plan, dataset, result)
            if not directory.writable:
                return None
            directory.mark_latest(config.cache)
            print_summary(run := Run(directory))
            if config.tracker:
                log_to_mlflow(run)
            return run


@contextmanager
def _suggest_resume_on_interrupt(directory: RunDirectory) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        with suppress(OSError):
            command = format_command("resume", f"run={directory.path}")
            log.info(f"\nInterrupted. To resume:\n  {command}")
        raise


def _save_results(
    directory: RunDirectory, plan: Plan, dataset: Dataset, result: TrainingResult
) -> None:
    """Write the predictions and the report, and last metrics.json, which marks a finished run."""
    directory.write_split(dataset, result.out_of_fold and plan.split.out_of_fold)
    save_predictions(directory, result)
    start_time, timings = time.perf_counter(), result.metrics["timings"]
    write_label_issues(directory.label_issues, result.label_issues)
    verdict = create_verdict(result)
    verdict["next"] = choose_next_step(directory, plan, result, verdict)
    result = replace(result, metrics=result.metrics | {"verdict": verdict})
    assets = collect_assets(directory, plan, dataset, result)
    write_text(directory.report, render_report(directory, plan, assets, result))
    seconds = timings["seconds"] | {"report": round(time.perf_counter() - start_time, 3)}
    write_json(directory.metrics, result.metrics | {"timings": timings | {"seconds": seconds}})
    directory.state.unlink(missing_ok=True)


def read_labels(config: Config, cache: Cache, data: Any = None) -> tuple[Task, Index, DataSummary]:
    """Read the source and parse its labels. Nothing is decoded, so label errors show at once."""
    task_name = get_explicit_task(config)
    index = read_source(config.data, cache, data, task_name and TASKS[task_name].annotation)
    task, index, reason = resolve_task(index, task_name)
    if config.data.class_weights == "balanced":
        # This raises if the task has no class weights.
        task.compute_sample_weights(task.encode_targets(get_targets(index.samples)))
    log.info(f"Found {task.describe()} in {index.origin}")
    if index.layout:
        log.info(index.layout)
    demo = data is None and is_demo(config.data)
    summary = DataSummary.from_index(index, task, demo, reason)
    return task, index, replace(summary, prior_backbones=plan_prior_backbones(config.model, task))


def prepare_dataset(
    config: Config,
    plan: Plan,
    task: Task,
    index: Index,
    cache: Cache,
    directory: RunDirectory | None,
) -> Dataset:
    """Decode and split the images. A resumed run keeps the splits recorded in `directory`."""
    if plan.converts_arrays and not config.data.window:
        index = convert_training_arrays(index)
    if run := load_previous_run(plan.backbones[0]) if plan.backbones[0].run else None:
        missing = [name for name in run.classes if name not in task.classes]
        if missing and type(run.task) is type(task):
            note = (
                f"the new model will not know {format_list(missing)}: {run.path} did, "
                "but this data has no such images."
            )
            index = replace(index, notes=[*index.notes, note])
    recorded_splits = directory.read_splits() if directory and directory.state.exists() else None
    decoder = Decoder(plan.geometry, version=plan.decoder_version).apply_settings(config.data)

    def split_images(previous_images: Fingerprints | None) -> Dataset:
        return open_dataset(
            index, task.get_strata, decoder, plan.split, cache, previous_images, recorded_splits
        )

    dataset = split_images(run.read_training_images(backbone_only=True) if run else None)
    if prior := find_prior(plan, task, dataset):  # Its head's images cannot be scored either.
        dataset = split_images(prior.run.read_training_images())
    task.check_trainable(get_targets(dataset.train), describe_skipped_files(dataset.index))
    dataset.log_summary()
    check_validation(dataset, plan.split)
    return dataset


def _get_plan(
    config: Config, summary: DataSummary, directory: RunDirectory | None, options: KerasOptions
) -> Plan:
    """Return the plan that `directory` holds for these settings, or else resolve a new one."""
    strategy = options.strategy or (join_cluster() if get_cluster_config() else None)
    objects = options.list_explicit()
    existing = directory if directory and directory.has_config(config) else None
    if existing and (saved := existing.read_plan()):
        if not existing.finished:
            check_hardware(saved, detect_hardware())
            if missing := [name for name in saved.python_objects if not getattr(options, name)]:
                raise FinetuneError(
                    f"this run received its {format_list(missing)} in Python. Repeat that call."
                )
        return saved
    backbone = plan_explicit_backbone(config.model, config.recipe.pretrained)
    devices = strategy.num_replicas_in_sync if strategy else None
    plan = resolve_plan(config, summary, detect_hardware(), backbone, objects, devices)
    if existing and existing.state.exists():  # Format 1 has no plan, and used a held-out split.
        split = replace(plan.split, out_of_fold=False)
        plan = replace(plan, split=split, decoder_version=1, has_prior=False, converts_arrays=False)
    return plan
