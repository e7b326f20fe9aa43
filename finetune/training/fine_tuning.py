"""One fine-tuning stage: Keras `fit` on the first backbone's layers after its frozen prefix."""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing, nullcontext
from functools import partial
from itertools import batched

import keras
import numpy as np
import psutil
import tensorflow as tf

from finetune._internal.console import log
from finetune._internal.tensorflow_setup import disable_tf32
from finetune.artifacts.network import Branch
from finetune.backbones.backbone import Backbone
from finetune.backbones.graph import Graph
from finetune.cache.shards import hash_value
from finetune.config.schema import Stage
from finetune.data import pipeline
from finetune.data.dataset import Dataset
from finetune.data.index import Sample, get_targets
from finetune.heads.linear import LinearHead
from finetune.training import callbacks, user_callbacks
from finetune.training.execution import Execution, choose_execution
from finetune.training.feature_cache import CachedViewLoader, FeatureCache, View
from finetune.training.features import FeatureStore
from finetune.training.objective import KerasObjective, convert_log_value
from finetune.training.optimizers import SharedLossScale, create_optimizer
from finetune.training.options import KerasOptions
from finetune.training.trainable_model import TrainableModel, TrainingLoop
from finetune.training.validation import Validator

_LR_CALLBACKS = (keras.callbacks.LearningRateScheduler, keras.callbacks.ReduceLROnPlateau)
_INPUT_OPTIONS = tf.distribute.InputOptions(experimental_per_replica_buffer_size=2)


def fine_tune_model(
    stage: Stage,
    branch: Branch,
    head: keras.layers.Dense,
    dataset: Dataset,
    store: FeatureStore,
    validator: Validator,
    options: KerasOptions,
) -> None:
    """Train `branch` and `head` in place, from the epoch that `validator.state` has reached."""
    plan, task, state = store.plan, validator.task, validator.state
    backbone, objective = branch.backbone, validator.objective
    split_index, dtype = backbone.graph.find_split_index(stage.freeze), plan.backbones[0].precision
    seed = int.from_bytes(hash_value([plan.seed, stage.name])[:8])
    log.info(_describe_stage(stage, backbone.graph, split_index, plan.view_size, options))

    view_caches = _cache_views(stage, backbone, split_index, dataset, store)
    schedule = pipeline.BatchSchedule(len(dataset.train), stage.batch_size, seed)
    first_epoch, steps_per_epoch = state.progress.epoch, schedule.steps_per_epoch
    steps = range(first_epoch * steps_per_epoch, stage.epochs * steps_per_epoch)
    micro_steps, device = steps_per_epoch * stage.accumulate, head.kernel.value.device
    with store.strategy.scope():
        has_strategy = tf.distribute.has_strategy()
    execution = choose_execution(
        "GPU" in device,
        stage.epochs * micro_steps,
        is_macos=psutil.MACOS,
        has_strategy=has_strategy,
        has_custom_functions=objective.has_custom_functions or bool(options.optimizer),
        observes_steps=store.profiler.config.enabled
        or any(map(user_callbacks.has_batch_hooks, options.callbacks)),
    )
    images = pipeline.ImageLoader(dataset.image_cache, plan.augment, plan.view_size, seed)
    loader: pipeline.BatchLoader = pipeline.CropLoader(images) if execution.is_on_device else images
    if is_cached := bool(view_caches):
        loader = CachedViewLoader(view_caches)
    timer = pipeline.InputWaitTimer()
    labels = task.encode_targets(get_targets(dataset.train))
    weights = task.compute_sample_weights(labels) if plan.balanced else np.ones(len(labels), "f4")

    def create_batches(context: tf.distribute.InputContext) -> tf.data.Dataset:
        """Return this worker's shards of each step's batch."""
        shard_count = context.num_replicas_in_sync * stage.accumulate
        per_worker, worker = shard_count // context.num_input_pipelines, context.input_pipeline_id
        timer.shards_per_batch = per_worker // stage.accumulate
        return pipeline.create_training_dataset(
            loader,
            dataset.train,
            lambda rows: (task.build_label_matrix(labels[rows]), weights[rows]),
            plan.augment,
            schedule,
            steps,
            shard_count,
            range(worker * per_worker, (worker + 1) * per_worker),
            timer,
            (execution.steps_per_execution + 1) * timer.shards_per_batch,
        )

    # The default strategy is the only one that does not prefetch to its device.
    input_strategy = store.strategy
    if execution.is_on_device and not has_strategy:
        input_strategy = tf.distribute.OneDeviceStrategy(device)

    extract_validation = _create_validation_function(backbone, validator.samples, store)

    def validate_weights(epoch: int, logs: callbacks.Logs) -> None:
        """Add the validation metrics to `logs`, where the user's callbacks then find them."""
        row = {"epoch": epoch + 1} | {name: convert_log_value(x) for name, x in logs.items()}
        row["learning_rate"] = float(model.optimizer.learning_rate.numpy())
        logits = LinearHead(*head.get_weights()).predict(extract_validation())
        logs.update(validator.record_epoch(stage, row, logits))

    def validate_epoch(epoch: int, logs: callbacks.Logs) -> None:
        with adapter.wrap_validation(epoch, logs) if adapter else nullcontext():
            validate_weights(epoch, logs)

    deadline = store.profiler.start_time + (plan.seconds_for_fitting or math.inf)
    is_scheduled = not options.optimizer and not any(
        isinstance(callback, _LR_CALLBACKS) for callback in options.callbacks
    )
    lr_options = stage, steps_per_epoch, state, is_scheduled and bool(options.callbacks)
    scheduler, update_lr = callbacks.LearningRateScheduler(*lr_options), None
    if is_scheduled and execution.steps_per_execution > 1:
        scheduler = callbacks.DeviceLearningRateScheduler(*lr_options)
        update_lr = scheduler.update_learning_rate
    loop = TrainingLoop(
        plan.view_size, micro_steps, execution.steps_per_execution, timer, update_lr
    )
    adapter, matmul_precision = None, nullcontext() if execution.is_on_device else disable_tf32()
    with store.profiler.time_phase(stage.name), matmul_precision:
        if options.callbacks:  # first, because building it makes every layer trainable
            image_model = user_callbacks.build_callback_model(
                branch, head, objective, plan.geometry
            )
        with store.strategy.scope():
            model = TrainableModel(backbone, head, split_index, is_cached, dtype, stage.batchnorm)
            optimizer = _compile_model(model, stage, objective, dtype, options, execution)
            state.restore_optimizer(optimizer)
        model.loop, lengths = loop, loop.execution_lengths
        if options.callbacks:
            user_callbacks.compile_callback_model(image_model, model, objective)
            is_continued = any("loss" in row for row in state.progress.history)
            adapter = user_callbacks.UserCallbacks(
                options.callbacks, image_model, is_continued, micro_steps
            )
        with closing(callbacks.StepMonitor(stage, steps, lengths, store.profiler)) as monitor:
            model.fit(
                input_strategy.distribute_datasets_from_function(create_batches, _INPUT_OPTIONS),
                epochs=stage.epochs,
                initial_epoch=first_epoch,
                steps_per_epoch=len(lengths),
                shuffle=False,
                verbose=0,
                callbacks=[
                    *([scheduler] if is_scheduled else []),
                    monitor,
                    keras.callbacks.LambdaCallback(on_epoch_end=validate_epoch),
                    *([adapter] if adapter else []),
                    keras.callbacks.LambdaCallback(on_epoch_end=scheduler.detect_external_lr),
                    callbacks.EarlyStoppingCheckpoint(stage, state, deadline),
                ],
            )
        if adapter and adapter.has_selected_weights():
            if (epoch := adapter.find_current_epoch()) is None:  # such as an average of epochs
                validate_weights((epoch := state.progress.epoch) - 1, {})
            state.select_epoch(stage.name, epoch)


def _cache_views(
    stage: Stage, backbone: Backbone, split_index: int, dataset: Dataset, store: FeatureStore
) -> list[FeatureCache]:
    """Return the frozen layers' outputs for each training view, if they are cached."""
    if not split_index or not stage.views:
        return []
    extractor = store.create_extractor(backbone, 0, stop=split_index)
    views = (View(store.plan.view_size, store.plan.augment, n) for n in range(stage.views))
    caches = {f"View {v.index + 1}/{stage.views}": store.open_cache(extractor, v) for v in views}
    return [*caches.values()] if store.fill_caches(caches, dataset.train) else []


def _create_validation_function(
    backbone: Backbone, samples: Sequence[Sample], store: FeatureStore
) -> Callable[[], np.ndarray]:
    """Return a function that computes the output (n, d) for `samples` with the current weights."""
    start = prefix.split.split_index if (prefix := store.prefix) else 0
    extractor = store.create_extractor(backbone, 0, start=start, track_weights=True)

    def extract_features() -> np.ndarray:
        inputs: Iterable[np.ndarray]
        if prefix:
            inputs = (
                prefix.split.unpack_rows(rows)[1] for rows in prefix.cache.stream_features(samples)
            )
        else:
            batches = batched(samples, extractor.batch_size, strict=False)
            inputs = map(store.image_cache.read_centered, batches)
        return np.concatenate([*extractor.extract(inputs)])

    return extract_features


def _compile_model(
    model: TrainableModel,
    stage: Stage,
    objective: KerasObjective,
    dtype: str,
    options: KerasOptions,
    execution: Execution,
) -> keras.Optimizer:
    """Compile `model`, and return its built optimizer."""
    variables, head = model.trainable_variables, model.tail_layers[-1]
    optimizer = (options.optimizer or partial(create_optimizer, stage, head, variables))()
    if dtype == "float16":
        optimizer = SharedLossScale(optimizer)
    loss, metrics = objective.create_loss(stage.label_smoothing), objective.create_metrics() or None
    model.compile(
        optimizer, loss, metrics=metrics, jit_compile=execution.uses_xla, auto_scale_loss=False
    )
    optimizer.build(variables)
    return optimizer


def _describe_stage(
    stage: Stage, graph: Graph, split_index: int, size: int, options: KerasOptions
) -> str:
    def format_range(blocks: list[str]) -> str:
        return f"{blocks[0]} to {blocks[-1]}" if len(blocks) > 2 else ", ".join(blocks) or "nothing"

    frozen = [name for name, end in graph.blocks.items() if end <= split_index]
    trainable = [name for name in graph.blocks if name not in frozen]
    layers = f"{format_range(trainable)} and the head" if trainable else "the head"
    views = f"{stage.views} cached views" if stage.views else "fresh augmentations"
    optimizer = f"{stage.optimizer} with learning rate {stage.lr:.2g}"
    return (
        f"{stage.name}: fine-tuning {layers} ({graph[split_index:].parameter_count / 1e6:.1f}M "
        f"parameters); frozen: {format_range(frozen)}; batchnorm={stage.batchnorm}\n"
        f"  {stage.epochs} epochs on {views} of {size} pixels, batch size {stage.batch_size}, "
        f"{'your optimizer' if options.optimizer else optimizer}"
    )
