"""A recipe with fine-tuning: its stages in order, resumably, and their best checkpoint."""

import gc
from dataclasses import replace

import numpy as np
import tensorflow as tf

from finetune._internal.console import log
from finetune.artifacts.network import Branch, Network
from finetune.artifacts.run_directory import RunDirectory
from finetune.backbones.pooling import OUTPUT_LAYER
from finetune.config.schema import Stage
from finetune.data.dataset import Dataset
from finetune.errors import FinetuneError
from finetune.heads.linear import LinearHead
from finetune.tasks import Task
from finetune.tasks.intervals import count_effective_groups
from finetune.training.checkpoint import TrainingState
from finetune.training.features import FeatureStore, PooledFeatures
from finetune.training.fine_tuning import fine_tune_model
from finetune.training.flips import detect_label_changing_flips
from finetune.training.linear_probe import FittedModel, fit_initial_head, fit_linear_probe
from finetune.training.objective import KerasObjective
from finetune.training.options import KerasOptions
from finetune.training.validation import (
    Validator,
    compute_held_out_logits,
    get_groups,
    select_validation,
)

SATURATED_METRIC = 0.99  # a probe with this validation metric skips optional fine-tuning


def run_stages(
    task: Task,
    dataset: Dataset,
    features: PooledFeatures,
    probe: FittedModel | None,
    run_directory: RunDirectory,
    options: KerasOptions,
    objective: KerasObjective,
) -> FittedModel:
    """Run the stages of the plan, and return the model of the best checkpoint.

    `probe` is the result of the first stage, if that is a linear probe on `features`.
    """
    branches, store, plan = features.branches, features.store, features.store.plan
    backbone, stages, probes = branches[0].backbone, plan.stages, {0: probe} if probe else {}
    output_only = (replace(branches[0], feature_layers=(OUTPUT_LAYER,)),)
    with store.strategy.scope():
        head = _create_random_head(branches[0], task, plan.seed).build_dense()
    val_samples = select_validation(dataset)
    state = TrainingState(
        run_directory.state if run_directory.writable else None,
        [*backbone.graph.weights, *head.weights],
        count_effective_groups(get_groups(dataset, val_samples, probe)),
        f"val_{task.metric_names[0]}",
        plan.must_win or plan.has_prior,  # a few new images must not displace the prior
    )
    if run_directory.state.exists():
        state.load(run_directory.state)
        log.info(f"Continuing after {len(state.progress.history)} finished epochs.")
    validator = Validator(task, val_samples, plan.balanced, state, store.profiler, objective)
    history = state.progress.history

    def get_probe(index: int) -> FittedModel:
        if index not in probes:
            tuned, frozen_fit = PooledFeatures(branches, store), probe.head_fit if probe else None
            probes[index] = fit_linear_probe(plan, task, dataset, tuned, frozen_fit)
        return probes[index]

    for index, stage in list(enumerate(stages))[state.progress.stage :]:
        if plan.must_win and index == 1 and history[0][state.metric_name] >= SATURATED_METRIC:
            log.info("The linear probe leaves too little to gain, so fine-tuning is skipped.")
            break
        if stage.solve and state.has_diverged and not state.is_best_fine_tuned:
            log.info(f"Fine-tuning has diverged, so the {stage.name} stage is skipped.")
        elif stage.solve:
            if state.is_best_fine_tuned:  # an earlier epoch, if the later ones overfitted
                state.restore_best()
            logits = compute_held_out_logits(get_probe(index), val_samples)
            validator.record_epoch(stage, {"epoch": 1}, logits)
        else:
            if index and stages[index - 1].solve and not state.progress.epoch:
                initial = fit_initial_head(plan, task, dataset, PooledFeatures(branches[:1], store))
                head.set_weights([initial.kernel, initial.bias])
            # Only now is the backbone unchanged. The checkpoint keeps the result for a resume.
            if probe and index == 1 and not state.progress.epoch and _has_default_flips(store):
                is_changed = detect_label_changing_flips(task, dataset, features)
                state.progress.flips_change_labels = is_changed
            stage_store = _disable_flips(store) if state.progress.flips_change_labels else store
            try:
                fine_tune_model(
                    stage, output_only[0], head, dataset, stage_store, validator, options
                )
            except tf.errors.ResourceExhaustedError as error:
                raise _create_out_of_memory_error(stage) from error
            gc.collect()  # the stage's graphs and optimizer are large, and reference each other
        state.finish_stage()

    state.restore_best()
    best = {key: history[state.progress.best][key] for key in ("stage", "epoch")}
    best["chosen_by_validation"] = state.chosen_by_validation
    index = [stage.name for stage in stages].index(best["stage"])
    # Keras trains a linear head, so any other is fitted afterwards, on the fine-tuned features.
    if stages[index].solve or task.head is not LinearHead:
        model = get_probe(index)
    else:
        network = Network(task, output_only, LinearHead(*head.get_weights()))
        model = FittedModel(network, PooledFeatures(output_only, store), dataset.train)
    is_fine_tuned = not all(stage.solve for stage in stages[: index + 1])
    return replace(model, is_fine_tuned=is_fine_tuned, history={"kept": best, "history": history})


def _has_default_flips(store: FeatureStore) -> bool:
    """A user who asks for vertical flips or rotations has stated that orientation is irrelevant."""
    augment = store.plan.augment
    return augment.hflip and augment.detect_flips and not (augment.vflip or augment.turns)


def _disable_flips(store: FeatureStore) -> FeatureStore:
    augment = replace(store.plan.augment, hflip=False)
    return replace(store, plan=replace(store.plan, augment=augment))


def _create_random_head(branch: Branch, task: Task, seed: int) -> LinearHead:
    shape = (int(branch.backbone.graph.output.shape[0] or 0), len(task.classes))
    return LinearHead(np.random.default_rng(seed).normal(0, 0.01, shape), np.zeros(shape[1]))


def _create_out_of_memory_error(stage: Stage) -> FinetuneError:
    return FinetuneError(
        f"the device ran out of memory in the {stage.name} stage.\n"
        f"Try train.accumulate={stage.accumulate * 2}, which accumulates the gradients of smaller "
        f"batches, or train.batch_size={max(1, stage.batch_size // 2)}, or a smaller model.size."
    )
