"""Evaluating a saved run on any labelled source."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import numpy as np

from finetune._internal.console import log, log_warning
from finetune.artifacts.saved_run import SavedRun
from finetune.artifacts.scores import SplitScores, read_scores
from finetune.cache.shards import Cache
from finetune.config.schema import DataConfig
from finetune.data.dataset import check_skipped_fraction
from finetune.data.fingerprints import Fingerprints
from finetune.data.grouping import identify_and_group_images, link_samples
from finetune.data.images.decode import Decoder
from finetune.data.index import Index, Sample, get_targets
from finetune.data.readers.groups import assign_groups
from finetune.data.readers.sources import read_source
from finetune.data.splits import merge_groups
from finetune.errors import FinetuneError, format_list
from finetune.inference.prediction import BatchFunction, SampleOutput, run_model
from finetune.tasks import Task


@dataclass(frozen=True)
class SeenImages:
    """The images that a run trained on, and those that it scored."""

    training: Fingerprints
    scores: dict[str, SplitScores]  # by split; empty for a run of format 1

    @classmethod
    def from_run(cls, run: SavedRun) -> SeenImages:
        path = run.directory.scores
        return cls(run.read_training_images(), read_scores(path, run.task) if path.exists() else {})


def evaluate_run(
    run: SavedRun,
    task: Task,
    config: DataConfig,
    cache: Cache,
    data: Any,
    load_model: Callable[[], BatchFunction],
) -> dict[str, Any]:
    """Return the metrics on in-memory `data` or, if that is None, on the source in `config`.

    They exclude the images that overlap the run's training images, unless all of them do.
    """
    index, related = select_evaluation_split(run, task, config, cache, data)
    decoder = run.metadata.decoder.apply_settings(config)
    index, results = predict_index(task, index, decoder, load_model())
    samples, thumbnails = index.samples, np.array([result.thumbnail for result in results])
    seen = SeenImages.from_run(run)
    is_seen = seen.training.contains(samples, thumbnails)
    groups = find_groups(task, seen, index, thumbnails)
    overlap, seen_count = find_overlap(seen, samples, groups, is_seen, related), int(is_seen.sum())
    summary = f"{seen_count:,} of these {len(samples):,} images, or duplicates, were trained on"
    if grouped_count := overlap.sum() - seen_count:
        summary += f", and {grouped_count:,} more share a group with a training image"
    (log_warning if overlap.any() else log.info)(f"{summary}.")
    outputs = np.array([result.output for result in results])
    scores = SplitScores(samples, outputs, groups, np.ones_like(is_seen), overlap)
    metrics = scores.compute_metrics(task)
    if overlap.all():
        metrics = metrics["with_overlap"] | {"with_overlap": metrics["with_overlap"]}
    counts = {"trained_on": seen_count, "skipped": index.skipped}
    return metrics | {"held_out": not overlap.all()} | counts


def find_groups(task: Task, seen: SeenImages, index: Index, thumbnails: np.ndarray) -> np.ndarray:
    """Merge explicit groups, duplicates and video frames. The run's test images keep theirs."""
    samples, test = index.samples, seen.scores.get("test")
    stored = dict(zip((s.digest for s in test.samples), test.groups, strict=True)) if test else {}
    if all(sample.digest in stored for sample in samples):
        return merge_groups(samples, [stored[sample.digest] for sample in samples])
    strata = task.get_strata(get_targets(samples))
    return link_samples(samples, thumbnails, strata, index.group_rule)[0]


def find_overlap(
    seen: SeenImages,
    samples: Sequence[Sample],
    groups: np.ndarray,
    is_seen: np.ndarray,
    related: Sequence[Sample],
) -> np.ndarray:
    """Mark the images whose group trained the run. `is_seen` marks duplicates of training images.

    A run stores no group names, which mean nothing in another source. An explicit group is known
    by a training image among `related`, or by an image that the run itself found to overlap.
    """
    digests = set(seen.training.digests)
    for split in seen.scores.values():
        digests.update(sample.digest for sample in compress(split.samples, split.overlap))
    names = {sample.group for sample in related if sample.digest in digests} - {None}
    is_known = [sample.digest in digests or sample.group in names for sample in samples]
    return np.isin(groups, groups[is_seen | is_known])


def predict_index(
    task: Task, index: Index, decoder: Decoder, model: BatchFunction
) -> tuple[Index, list[SampleOutput]]:
    """Return `index` without its unreadable images, and the results for the remaining ones."""
    results = [
        result._replace(output=task.summarize_output(result.output, result.sample.target))
        if result.sample.target and not isinstance(result.output, str)
        else result
        for result in run_model(index.samples, decoder, model, "Evaluating", thumbnails=True)
    ]
    errors = {r.sample.name: r.output for r in results if isinstance(r.output, str)}
    results = [result for result in results if not isinstance(result.output, str)]
    skipped = index.skipped | errors
    index = replace(index, samples=[result.sample for result in results], skipped=skipped)
    check_skipped_fraction(index)
    if skipped:
        log_warning(f"skipped {len(skipped)} files that cannot be read: {format_list(skipped, 3)}.")
    return index, results


def select_evaluation_split(
    run: SavedRun, task: Task, config: DataConfig, cache: Cache, data: Any = None
) -> tuple[Index, list[Sample]]:
    """Return the images to evaluate, and the source's other images in their explicit groups.

    A source with predefined splits is evaluated on its test split, or else its validation split.
    """
    source = read_source(config, cache, data, task.annotation)
    if source.has_assumed_labels:
        raise FinetuneError(
            f"nothing says whether the images in {source.origin} are normal.\n"
            "Put them in directories such as good/ and defective/, or set data.classes=[NORMAL]."
        )
    with suppress(FinetuneError):  # the run's data.group need not apply to this source
        if not config.group and (rule := run.directory.read_config().data.group):
            source = assign_groups(source, rule)
    labeled_splits = {sample.split for sample in source.samples if sample.label}
    if split := next((name for name in ("test", "val") if name in labeled_splits), None):
        log.info(f"Using the {split} split of {source.origin}")

    def partition_samples(index: Index) -> tuple[list[Sample], list[Sample]]:
        others = [sample for sample in index.samples if split and sample.split != split]
        return [sample for sample in index.samples if not split or sample.split == split], others

    samples, others = partition_samples(source)
    index = task.parse_targets(replace(source, samples=samples))
    if not (samples := [sample for sample in index.samples if sample.target is not None]):
        raise FinetuneError(f"{source.origin} has no labelled images. Use the predict command.")
    group_names = {sample.group for sample in samples} - {None}
    related = [sample for sample in others if sample.group in group_names]
    decoder, related_names = run.metadata.decoder.apply_settings(config), {s.name for s in related}
    index = identify_and_group_images(replace(source, samples=[*samples, *related]), decoder, cache)
    samples, related = partition_samples(index)
    skipped = {name: reason for name, reason in index.skipped.items() if name not in related_names}
    return replace(index, samples=samples, skipped=skipped), related
