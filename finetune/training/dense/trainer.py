"""The training flow of a dense task: cache feature maps, fit a head on them, and evaluate it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import batched, chain
from typing import Any

import numpy as np
from PIL import Image

from finetune._internal.console import log
from finetune._internal.parallel import map_in_parallel
from finetune._internal.tensorflow_setup import use_float32_policy
from finetune.artifacts.label_issues import find_label_issues
from finetune.artifacts.network import Network
from finetune.artifacts.result import TrainingResult
from finetune.artifacts.run_directory import RunDirectory
from finetune.artifacts.scores import SplitScores
from finetune.data.dataset import Dataset
from finetune.data.fingerprints import Fingerprints
from finetune.data.index import Sample, get_targets
from finetune.errors import FinetuneError
from finetune.heads.memory_bank import MemoryBank
from finetune.planning.plan import Plan
from finetune.tasks.dense import DecoderTask, DenseTask
from finetune.training.dense.features import DenseFeatures, RowCache
from finetune.training.evaluation import describe_dataset
from finetune.training.features import FeatureStore
from finetune.training.options import KerasOptions
from finetune.training.validation import find_overlap, select_history_metrics, select_validation

_MIN_GAIN = 0.045  # in the task's first metric; an upgrade takes about four times as long


@dataclass(frozen=True)
class _Model:
    network: Network
    features: DenseFeatures
    held_out_caches: Sequence[RowCache]
    out_of_fold: dict[Sample, np.ndarray]  # the outputs of a memory bank's training images
    history: list[dict[str, Any]]
    _summaries: dict[tuple[Sample, ...], np.ndarray] = field(default_factory=dict, init=False)

    def compute_outputs(self, samples: Sequence[Sample]) -> Iterator[np.ndarray]:
        """Yield each sample's float32 output, from a model that was not trained on it."""
        caches, network = self.held_out_caches, self.network
        if samples and samples[0] in self.out_of_fold:
            yield from map(self.out_of_fold.__getitem__, samples)
            return
        for batch in batched(samples, self.features.plan.frozen_batch, strict=False):
            features = np.hstack([np.stack(cache.read(batch)) for cache in caches])
            yield from network.task.apply_activation(network.head.predict(features))

    def summarize_outputs(self, samples: Sequence[Sample]) -> np.ndarray:
        if (key := tuple(samples)) not in self._summaries:
            task = self.network.task
            pairs = zip(self.compute_outputs(samples), get_targets(samples), strict=True)
            batches = map_in_parallel(lambda pair: task.summarize_output(*pair), pairs, 4)
            self._summaries[key] = np.array([*chain.from_iterable(batches)])
        return self._summaries[key]


def train_dense_model(
    task: DenseTask,
    dataset: Dataset,
    store: FeatureStore,
    directory: RunDirectory,
    options: KerasOptions,
) -> tuple[Plan, TrainingResult]:
    """Also return the plan that was followed, which has the selected backbones."""
    if options.metrics:
        raise FinetuneError(f"task={task.name} does not support metrics. Leave it out.")
    with store.profiler.time_phase("start-up and photos"):
        features = DenseFeatures(store)
    if isinstance(task, DecoderTask):
        model = _fit_decoder(task, dataset, features, directory, options)
    else:
        model = _fit_memory_bank(task, dataset, features)
    if (plan := store.plan).upgrades:
        plan = _select_backbones(model, dataset)
        if is_upgraded := plan.backbones != store.plan.backbones:
            directory.state.unlink(missing_ok=True)  # first, since it does not fit the new plan
        directory.write_plan(plan)
        if is_upgraded:
            return train_dense_model(task, dataset, replace(store, plan=plan), directory, options)
    with store.profiler.time_phase("evaluation"):
        return plan, _evaluate_model(model, dataset)


def _fit_decoder(
    task: DecoderTask,
    dataset: Dataset,
    features: DenseFeatures,
    directory: RunDirectory,
    options: KerasOptions,
) -> _Model:
    select_validation(dataset)  # raises now, and not after training, if all overlap training
    with use_float32_policy():
        from finetune.training.dense.decoder import train_decoder

        head: Any
        head, history = train_decoder(task, dataset, features, directory, options)
    network = Network(task, tuple(features.branches), head)
    return _Model(network, features, features.open_features(None), {}, history)


def _select_backbones(model: _Model, dataset: Dataset) -> Plan:
    """Return the plan with its upgrade, unless the validation error leaves too little to gain."""
    task, plan, samples = model.network.task, model.features.plan, select_validation(dataset)
    model.features.fill_caches(model.held_out_caches, samples, "validation feature maps")
    labels = task.encode_targets(get_targets(samples))
    metric = task.compute_metrics(model.summarize_outputs(samples), labels)[task.metric_names[0]]
    [upgrade], name = plan.upgrades, plan.backbones[0].model.name
    reason = f"{name} alone has a validation {task.diagnostics.metric_title} of {metric:.3f}"
    if (1 - metric) * upgrade.max_error_reduction >= _MIN_GAIN:
        backbones = upgrade.backbone, *plan.backbones
        plan = replace(plan, backbones=backbones, expected_seconds=upgrade.expected_seconds)
    log.info(f"Selected {', '.join(b.model.name for b in plan.backbones)}: {reason}.")
    return replace(plan, upgrades=(), reasons=plan.reasons | {"backbones": reason})


def _fit_memory_bank(task: DenseTask, dataset: Dataset, features: DenseFeatures) -> _Model:
    samples, [cache] = dataset.train, features.open_features(0)
    if len({*(groups := np.array([dataset.groups[sample] for sample in samples]))}) < 2:
        raise FinetuneError(
            f"the normal images of {dataset.index.origin} are all duplicates or of one group, so "
            "none can set the threshold.\nAdd images of other parts, or set data.group=none."
        )
    features.fill_caches([cache], samples, "feature maps")

    def read_patches(index: int) -> np.ndarray:
        return cache.read([samples[index]])[0].astype(np.float32)

    def pool_distances(distances: np.ndarray) -> np.ndarray:
        return task.apply_activation(distances[None, ..., None])[0]

    with features.store.profiler.time_phase("memory bank"):
        bank = MemoryBank.fit(
            read_patches, groups, lambda x: pool_distances(x).max(), features.plan.seed
        )
        outputs = {
            sample: pool_distances(bank.compute_distances(read_patches(index), groups[index]))
            for index, sample in enumerate(samples)
        }
    history = [{"stage": features.plan.stages[0].name, "epoch": 1}]
    return _Model(
        Network(task, tuple(features.branches), bank.to_head()),
        features,
        features.open_features(None),
        outputs,
        history,
    )


def _list_unfinished_stages(plan: Plan, history: Sequence[dict[str, Any]]) -> Iterator[str]:
    for stage in plan.stages:
        if (count := sum(row["stage"] == stage.name for row in history)) < stage.epochs:
            yield f"the {stage.name} stage was stopped after {count} of {stage.epochs} epochs."


def _evaluate_model(model: _Model, dataset: Dataset) -> TrainingResult:
    """Calibrate on the validation split and any out-of-fold outputs, and then score each split."""
    features, out_of_fold = model.features, dataset.select_scorable([*model.out_of_fold])
    val, test = dataset.select_scorable(dataset.val), dataset.select_scorable(dataset.test)
    features.fill_caches(model.held_out_caches, [*val, *test], "held-out feature maps")

    def score_split(model: _Model, *parts: Sequence[Sample]) -> SplitScores:
        samples = [*chain(*parts)]
        summaries = np.concatenate([model.summarize_outputs(part) for part in parts if part])
        overlap = find_overlap(dataset, samples) & [s not in model.out_of_fold for s in samples]
        groups = np.array([dataset.groups[sample] for sample in samples])
        return SplitScores(samples, summaries, groups, np.ones_like(overlap), overlap)

    task, scores = model.network.task, {"val": score_split(model, out_of_fold, val)}
    _, summaries, labels, groups = scores["val"].select_held_out(task)
    task, scale, shift = task.calibrate(summaries, labels, False, groups)
    model = replace(model, network=replace(model.network, task=task))
    if model.out_of_fold:
        network = replace(model.network, head=model.network.head.rescale(scale, shift))
        outputs = {sample: output * scale for sample, output in model.out_of_fold.items()}
        model = replace(model, network=network, out_of_fold=outputs)
        scores["val"] = score_split(model, out_of_fold, val)
    if test:
        scores["test"] = score_split(model, test)

    metrics = {split: split_scores.compute_metrics(task) for split, split_scores in scores.items()}
    *history, last = model.history
    last = last | select_history_metrics(task, metrics["val"])
    samples, summaries, labels, _ = scores["val"].attach_labels(task)

    def draw_overlay(sample: Sample, image: Image.Image) -> Image.Image:
        assert isinstance(task, DenseTask) and sample.target
        return task.draw_overlay(image, sample.target, next(model.compute_outputs([sample])))

    trained = dataset.get_fingerprints(dataset.train)
    is_fine_tuned = len(features.plan.stages) > 1
    return TrainingResult(
        model.network,
        scores,
        out_of_fold=bool(out_of_fold) and not val,
        backbone_images=dataset.previous_images | (trained if is_fine_tuned else Fingerprints()),
        head_images=Fingerprints() if is_fine_tuned else trained,
        metrics={
            "task": task.name,
            **metrics,
            "out_of_fold": bool(out_of_fold),
            "head": {},
            "collapsed_to": None,
            **describe_dataset(dataset),
            "notes": [*dataset.notes, *_list_unfinished_stages(features.plan, model.history)],
            "kept": {"stage": last["stage"], "epoch": last["epoch"], "chosen_by_validation": False},
            "history": [*history, last],
        },
        label_issues=sorted(
            find_label_issues(task, samples, summaries, labels), key=lambda i: -i.odds
        ),
        learning_curve=[],
        draw_overlay=draw_overlay,
    )
