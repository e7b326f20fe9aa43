"""Groups: the samples that are not independent, and so must stay in one split."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from finetune.cache.shards import Cache
from finetune.data.duplicates.clustering import cluster_duplicates
from finetune.data.image_cache import identify_images
from finetune.data.images.decode import Decoder
from finetune.data.index import NO_GROUPS, Index, Sample
from finetune.data.linking import join_keys, link_by_keys
from finetune.data.splits import merge_groups
from finetune.data.targets import Boxes, Mask, Value, is_anomalous
from finetune.data.video import find_frame_blocks, separate_adjacent_frames

_MIN_GROUPS_PER_STRATUM = 5


def identify_and_group_images(index: Index, decoder: Decoder, cache: Cache) -> Index:
    """Run `identify_images`, and join DICOM patients to detected groups, which may be finer."""
    if index.group_rule:
        index = identify_images(index, decoder, cache)
        return _set_groups(index) if index.group_rule == NO_GROUPS else index
    detected = {sample.name: sample.group for sample in index.samples if sample.group}
    index = identify_images(_set_groups(index) if detected else index, decoder, cache)
    patients = [sample.group for sample in index.samples]
    if any(patients):
        index = replace(index, grouping=" and ".join(filter(None, [index.grouping, "DICOM tags"])))
    if not detected:
        return index
    return _set_groups(index, join_keys(patients, [detected.get(s.name) for s in index.samples]))


def _set_groups(index: Index, groups: Sequence[str | None] = ()) -> Index:
    """Return a copy of `index` with one of `groups` for each sample, or by default with none."""
    pairs = zip(index.samples, groups or [None] * len(index.samples), strict=True)
    samples = [s if s.group == group else replace(s, group=group) for s, group in pairs]
    return replace(index, samples=samples)


def link_samples(
    samples: Sequence[Sample], thumbnails: np.ndarray, strata: Sequence[str], group_rule: str | None
) -> tuple[np.ndarray, np.ndarray, list[int | None]]:
    """Return each sample's group, its cluster of near-duplicates, and its block of video frames."""
    duplicates, frame_blocks = cluster_duplicates(thumbnails), np.full(len(samples), -1)
    if group_rule != NO_GROUPS:
        frame_blocks, shots = find_frame_blocks(samples, thumbnails, strata, duplicates)
        duplicates = separate_adjacent_frames(samples, shots, duplicates)
    # A defective part resembles the normal ones, and is not their duplicate.
    if any(anomalous := [is_anomalous(sample.target) for sample in samples]):
        duplicates = link_by_keys([*zip(duplicates.tolist(), anomalous, strict=True)])
    blocks = [None if block < 0 else block for block in frame_blocks.tolist()]
    return merge_groups(samples, link_by_keys(duplicates.tolist(), blocks)), duplicates, blocks


def has_continuous_targets(samples: Sequence[Sample]) -> bool:
    return bool(samples) and isinstance(samples[0].target, Value | Mask | Boxes)


def count_groups(strata: Sequence[str], groups: Sequence[int]) -> Counter[str]:
    """Return the number of distinct groups in each stratum."""
    return Counter(stratum for stratum, _ in {*zip(strata, groups, strict=True)})


def pool_strata(samples: Sequence[Sample], strata: list[str], groups: Sequence[int]) -> list[str]:
    """Return a single stratum if the bins of a continuous target have too few groups to split."""
    counts = count_groups(strata, groups)
    is_grouped = 2 * counts.total() <= len(strata)
    is_sparse = min(counts.values(), default=0) < _MIN_GROUPS_PER_STRATUM
    should_pool = has_continuous_targets(samples) and is_grouped and is_sparse
    return [""] * len(strata) if should_pool else strata
