"""Finding the images and the outputs on which two runs can be compared."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from finetune.artifacts.saved_run import SavedRun
from finetune.artifacts.scores import SplitScores, read_format_1_scores, read_scores
from finetune.cache.shards import Cache
from finetune.config.schema import DataConfig
from finetune.data.index import Sample
from finetune.data.splits import merge_groups
from finetune.errors import FinetuneError
from finetune.evaluation import evaluator
from finetune.inference.prediction import BatchFunction
from finetune.tasks import Task
from finetune.tasks.parsing import normalize_name


class Pairing(NamedTuple):
    """The same images in the same order for two runs, each with that run's targets and outputs."""

    samples: list[Sequence[Sample]]
    outputs: list[np.ndarray]
    groups: np.ndarray
    split: str  # "test", "held-out" or "given"
    description: str
    excluded_counts: dict[str, int]  # by reason


def match_classes(first: Task, second: Task) -> dict[str, str]:
    """Map the classes of `first` to those of `second` with the same name in any spelling."""
    exact = {name: name for name in {*first.classes} & {*second.classes}}
    variants = {normalize_name(name): name for name in second.classes if name not in exact}
    matches = {c: exact.get(c) or variants.get(normalize_name(c)) for c in first.classes}
    return {name: match for name, match in matches.items() if match}


def pair_stored_scores(runs: Sequence[SavedRun]) -> Pairing:
    """Pair the runs' common test images or, without any, all their common held-out images."""
    stored = [
        read_scores(run.directory.scores, run.task)
        if "task" in run.metrics
        else read_format_1_scores(run.directory, run.task, run.metrics)
        for run in runs
    ]
    for splits in (["test"], ["val", "test"]):
        first, second = (_concatenate_splits([s[k] for k in splits if k in s]) for s in stored)
        if not first or not second:
            continue
        a, b = (pairs := _match_samples(first.samples, second.samples)).T
        overlap = first.overlap[a] | second.overlap[b]
        a, b = pairs[~overlap & first.is_measured[a] & second.is_measured[b]].T
        if not len(a):
            continue
        description = "test images that both runs have"
        if "val" in splits:
            kinds = {"out-of-fold" if r.metrics.get("out_of_fold") else "validation" for r in runs}
            description = (
                f"images that both runs have, by their {' and '.join(sorted(kinds))} scores, "
                "since they have no test images in common"
            )
        # The images that either run groups are not independent.
        regrouped = [replace(second.samples[i], group=str(second.groups[i])) for i in b]
        return Pairing(
            [[first.samples[i] for i in a], [second.samples[i] for i in b]],
            [first.outputs[a], second.outputs[b]],
            merge_groups(regrouped, first.groups[a]),
            "held-out" if "val" in splits else "test",
            description,
            {"learned_from": int(overlap.sum())},
        )
    raise FinetuneError(
        f"{runs[0].path} and {runs[1].path} have no scores of the same images.\n"
        "Set data.path=PATH to labelled images that neither was trained on."
    )


def _concatenate_splits(splits: Sequence[SplitScores]) -> SplitScores | None:
    if len(splits) < 2:
        return splits[0] if splits else None
    arrays = zip(*((s.outputs, s.groups, s.is_measured, s.overlap) for s in splits), strict=True)
    return SplitScores([x for split in splits for x in split.samples], *map(np.concatenate, arrays))


def _match_samples(first: Sequence[Sample], second: Sequence[Sample]) -> np.ndarray:
    """Return the index pairs (n, 2) of equal files. Duplicates pair in label order."""

    def index_by_digest(samples: Sequence[Sample]) -> dict[bytes, list[int]]:
        rows = defaultdict(list)
        for digest, _, i in sorted((s.digest, str(s.target), i) for i, s in enumerate(samples)):
            rows[digest].append(i)
        return rows

    a, b = index_by_digest(first), index_by_digest(second)
    pairs = [pair for digest in a for pair in zip(a[digest], b[digest], strict=False)]
    return np.array(pairs, int).reshape(-1, 2)


def pair_source_predictions(
    runs: Sequence[SavedRun],
    config: DataConfig,
    cache: Cache,
    data: Any,
    load_model: Callable[[Any], BatchFunction],
) -> Pairing:
    """Run both models on a labelled source, except on images that overlap either's training."""
    first, second = (run.task for run in runs)
    names = match_classes(first, second)
    matched_classes = set(names.values())
    extra_classes = (name for name in second.classes if name not in matched_classes)
    union = replace(first, classes=(*first.classes, *extra_classes))
    index, related = evaluator.select_evaluation_split(runs[0], union, config, cache, data)
    run_results, file_count = [], len(index.samples) + len(index.skipped)
    for run in runs:
        decoder = run.metadata.decoder.apply_settings(config)
        index, results = evaluator.predict_index(run.task, index, decoder, load_model(run))
        run_results.append({result.sample: result for result in results})
        index = replace(index, skipped={})  # so that each is reported once
    samples, overlap = index.samples, np.zeros(len(index.samples), bool)
    seen_images = [*map(evaluator.SeenImages.from_run, runs)]
    for seen, by_sample in zip(seen_images, run_results, strict=True):
        thumbnails = np.array([by_sample[sample].thumbnail for sample in samples])
        overlap |= seen.training.contains(samples, thumbnails)
    groups = evaluator.find_groups(first, seen_images[0], index, thumbnails)
    for seen in seen_images:
        overlap = evaluator.find_overlap(seen, samples, groups, overlap, related)
    if overlap.all():
        raise FinetuneError(
            f"every image in {index.origin}, a duplicate of it or one of its group, "
            "trained one of these runs.\n"
            "Set data.path to other images, or omit it to use the runs' stored scores."
        )
    samples = [*compress(samples, ~overlap)]
    renamed = [
        replace(s, target=s.target and union.rename_target(s.target, names)) for s in samples
    ]
    return Pairing(
        [samples, renamed],
        [np.array([by_sample[sample].output for sample in samples]) for by_sample in run_results],
        groups[~overlap],
        "given",
        f"images of {index.origin} that neither run was trained on",
        {"learned_from": int(overlap.sum()), "unreadable": file_count - len(overlap)},
    )
