"""Video frames, found by numbered names and visual continuity, and divided into blocks.

A block is a contiguous range of frames that is validated as one group. It ends only where the label
changes or the scene does, so frames that share a label by being adjacent stay together.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from finetune.data.duplicates.search import iterate_batches
from finetune.data.index import Sample
from finetune.data.linking import group_by_key
from finetune.data.readers.groups import get_source_stem

_NUMBERED = re.compile(r"(.*?)(\d{1,18})(\D*)")
# The distance between consecutive frames, as a fraction of that between unrelated images.
_CONTINUOUS, _RELATED, _SCENE_CUT = 0.45, 0.8, 0.7
_MIN_CUT_DISTANCE = 0.1  # 1 - correlation; motion before a fixed camera stays below it
_MIN_FRAMES = 8
# A numbered sequence is a video if these fractions of its steps are continuous, or are related.
_MIN_CONTINUOUS_FRACTION, _MIN_RELATED_FRACTION = 0.55, 0.65
_MIN_RUN = 40  # consecutive continuous steps that show a video among still images
_REFERENCE_COUNT = 5  # the unrelated images that each frame is compared with
_BLOCK_COUNT, _MAX_BLOCK_SIZE = 10, 500  # a block has a tenth of the images, or 500 frames
_BLOCKS_PER_SINGLE_RUN = 5
_MIN_SPLIT_RUN = 10  # frames on both sides of a predefined split's boundary


def find_frame_blocks(
    samples: Sequence[Sample],
    thumbnails: np.ndarray,
    strata: Sequence[str],
    duplicates: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return each sample's block, and its shot: a range of frames without a scene cut.

    Both are -1 for a still image. `duplicates` has each sample's near-duplicate cluster.
    """
    blocks, shots = np.full(len(samples), -1), np.full(len(samples), -1)
    if not (sequences := [*_find_sequences(samples)]):
        return blocks, shots
    vectors = _compute_descriptors(thumbnails)
    targets = [str(sample.target) for sample in samples]
    are_classes = targets == list(strata)
    order = sorted(range(len(samples)), key=lambda row: samples[row].digest)
    overall = _measure_reference_distances(vectors, [""] * len(samples), order)
    reference = _measure_reference_distances(vectors, strata, order) if are_classes else overall
    labels = np.unique(targets, return_inverse=True)[1]
    block_size = min(len(samples) / _BLOCK_COUNT, _MAX_BLOCK_SIZE)
    videos = []
    for rows in sequences:
        first, second = rows[:-1], rows[1:]
        steps = _measure_distances(vectors, first, second)
        ratios = steps / np.minimum(reference[first], reference[second]).clip(1e-6)
        for start, stop in _find_videos(ratios):
            video = rows[start : stop + 1]
            if _are_duplicate_runs(duplicates[video], ratios[start:stop]):
                continue
            min_distance = max(_MIN_CUT_DISTANCE, 2 * np.median(steps[start:stop]))
            is_cut = steps[start:stop] > np.maximum(_SCENE_CUT * overall[video[:-1]], min_distance)
            for shot in np.split(video, np.flatnonzero(is_cut) + 1):
                shots[shot] = shot[0]
            ends = np.flatnonzero(is_cut | (np.diff(labels[video]) != 0)) + 1
            forced = _find_split_boundaries([samples[row].split for row in video])
            for block in np.split(video, _choose_block_ends(ends, forced, block_size)):
                blocks[block] = block[0]
            videos.append(video)
    if videos and are_classes:
        _split_single_blocks(blocks, np.concatenate(videos), labels)
    return blocks, shots


def separate_adjacent_frames(
    samples: Sequence[Sample], shots: np.ndarray, duplicates: np.ndarray
) -> np.ndarray:
    """Dissolve the clusters of `duplicates` that lie in one shot and one predefined split.

    Adjacent frames look like near-duplicates, and their chains would join all blocks.
    """
    origins = defaultdict(set)
    for cluster, shot, sample in zip(duplicates, shots.tolist(), samples, strict=True):
        origins[cluster].add((shot, sample.split))
    dissolved = (shots >= 0) & [len(origins[cluster]) == 1 for cluster in duplicates]
    return np.where(dissolved, duplicates.max() + 1 + np.arange(len(samples)), duplicates)


def _find_sequences(samples: Sequence[Sample]) -> Iterator[np.ndarray]:
    """Yield the rows whose names differ only in their last number, in the order of that number.

    The frames of a video may be filed under several classes. Where numbers repeat between
    directories, the class directory alone is ignored, and failing that none is.
    """
    templates = defaultdict(list)
    for row, sample in enumerate(samples):
        if match := _NUMBERED.fullmatch(get_source_stem(sample.name)):
            directory = sample.name.rpartition(os.sep)[0]
            names = directory.split(os.sep)  # noqa: PTH206
            scopes = ("", "/".join(name for name in names if name != sample.label), directory)
            templates[match[1], match[3]].append((int(match[2]), row, scopes))
    for members in templates.values():
        if len(members) < _MIN_FRAMES:
            continue
        counts = [len({(n, scopes[level]) for n, _, scopes in members}) for level in range(3)]
        level = next(level for level, count in enumerate(counts) if count >= 0.95 * counts[-1])
        sequences = defaultdict(list)
        for _, row, scopes in sorted(members):
            sequences[scopes[level]].append(row)
        yield from (np.array(rows) for rows in sequences.values() if len(rows) >= _MIN_FRAMES)


def _compute_descriptors(thumbnails: np.ndarray) -> np.ndarray:
    """Return centered unit vectors of 10 x 10 means, which noise and small motion hardly change."""
    vectors, cell_size = np.empty((len(thumbnails), 100), "f4"), thumbnails.shape[1] // 10
    for batch in iterate_batches(len(thumbnails)):
        cells = thumbnails[batch].reshape(-1, 10, cell_size, 10, cell_size)
        vectors[batch] = cells.mean((2, 4), dtype="f4").reshape(-1, 100)
    vectors -= vectors.mean(1, keepdims=True)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-3)


def _measure_distances(vectors: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.asarray(1 - np.einsum("ij,ij->i", vectors[first], vectors[second]))


def _measure_reference_distances(
    vectors: np.ndarray, strata: Sequence[str], order: Sequence[int]
) -> np.ndarray:
    """Return each image's median distance to those before it in its stratum, in an arbitrary order.

    Files that are numbered class by class resemble their neighbors without being a video.
    """
    partners = np.empty((_REFERENCE_COUNT, len(vectors)), int)
    for rows in group_by_key(order, (strata[row] for row in order)).values():
        partners[:, rows] = [np.roll(rows, shift + 1) for shift in range(_REFERENCE_COUNT)]
    all_rows = np.arange(len(vectors))
    return np.asarray(np.median([_measure_distances(vectors, all_rows, p) for p in partners], 0))


def _find_videos(ratios: np.ndarray) -> list[tuple[int, int]]:
    """Return ranges of steps: the whole sequence if it is mostly continuous, or its long runs."""
    continuous = ratios < _CONTINUOUS
    error = 0.5 / np.sqrt(len(ratios))  # the largest standard error of a fraction
    if (
        continuous.mean() - error >= _MIN_CONTINUOUS_FRACTION
        or (ratios < _RELATED).mean() - 3 * error >= _MIN_RELATED_FRACTION
    ):
        return [(0, len(continuous))]
    runs = np.flatnonzero(np.diff(continuous, prepend=False, append=False)).reshape(-1, 2)
    return [(start, stop) for start, stop in runs.tolist() if stop - start >= _MIN_RUN]


def _are_duplicate_runs(duplicates: np.ndarray, ratios: np.ndarray) -> bool:
    """Return whether the images are unrelated ones, each followed by its near-duplicates."""
    between = ratios[np.diff(duplicates) != 0]
    is_contiguous = len(between) < len(np.unique(duplicates))
    return is_contiguous and bool((between < _RELATED).sum() <= len(between) / 3)


def _find_split_boundaries(splits: Sequence[str | None]) -> set[int]:
    """Return where the source divides a video into contiguous splits, not interleaved ones."""
    changes = [n + 1 for n, (first, second) in enumerate(pairwise(splits)) if first != second]
    lengths = np.diff([0, *changes, len(splits)])
    return {n for k, n in enumerate(changes) if lengths[k : k + 2].min() >= _MIN_SPLIT_RUN}


def _choose_block_ends(allowed: np.ndarray, forced: set[int], block_size: float) -> list[int]:
    ends = [0]
    for end in sorted({*allowed.tolist(), *forced}):
        if end in forced or end - ends[-1] >= block_size:
            ends.append(end)
    return ends[1:]


def _split_single_blocks(blocks: np.ndarray, order: np.ndarray, labels: np.ndarray) -> None:
    """In place, divide the classes that lie in a single block, which nothing could validate.

    One uninterrupted run is split only if at least half the classes have nothing else. A rare class
    is better left out of the metrics than scored on its own neighbors.
    """
    is_end = (np.diff(labels[order]) != 0) | (np.diff(blocks[order]) != 0)
    all_runs = np.split(order, np.flatnonzero(is_end) + 1)
    runs_by_label = group_by_key(all_runs, (labels[run[0]] for run in all_runs))
    with_stills = {*labels[blocks < 0]}
    confined = [
        runs
        for label, runs in runs_by_label.items()
        if label not in with_stills and len({blocks[run[0]] for run in runs}) == 1
    ]
    may_split = 2 * sum(len(runs) == 1 for runs in confined) >= labels.max() + 1
    for runs in confined:
        is_split = may_split and len(runs) == 1
        for chunk in np.array_split(runs[0], _BLOCKS_PER_SINGLE_RUN) if is_split else runs[1:]:
            blocks[chunk] = len(blocks) + chunk[:1]
