"""Single-linkage clusters of thumbnails that are close, and clearly closer than to any other."""

from collections.abc import Sequence

import numpy as np

from finetune.cache.shards import hash_value
from finetune.data.duplicates.search import NeighborIndex, iterate_batches, orient_images
from finetune.data.linking import find_components

_MIN_STD = 1.0  # in gray levels; a thumbnail with less is blank
_MAX_DISTANCE = 0.1  # between near-duplicates
_ROUNDING_DISTANCE = 0.0005  # caused by rounding alone
_MIN_SEPARATION = 1.5  # the distance to any other image, as a multiple of a cluster's threshold
_SEARCH_ROUNDS = 3
_MAX_REENCODING_ERROR = 4  # in gray levels of a thumbnail
_latest_clusters: dict[bytes, np.ndarray] = {}  # by content; the trials of a sweep share it


def cluster_duplicates(thumbnails: np.ndarray) -> np.ndarray:
    """Return each thumbnail's cluster index, independent of order. Blank ones are singletons."""
    hashes = np.array([hash_value(thumbnail.tobytes()) for thumbnail in thumbnails], "V16")
    if (clusters := _latest_clusters.get(key := hash_value(hashes.tobytes()))) is None:
        clusters = _compute_clusters(thumbnails, hashes)
        _latest_clusters.clear()
        _latest_clusters[key] = clusters
    return clusters.copy()


def _compute_clusters(thumbnails: np.ndarray, hashes: np.ndarray) -> np.ndarray:
    _, unique_rows, inverse = np.unique(hashes, return_index=True, return_inverse=True)
    has_detail = np.zeros(len(unique_rows), bool)
    for batch in iterate_batches(len(unique_rows)):
        has_detail[batch] = thumbnails[unique_rows[batch]].std((1, 2), dtype="f4") >= _MIN_STD
    clusters = np.full(len(unique_rows), -1)
    if has_detail.any():
        pairs, distances = _find_close_pairs(thumbnails[unique_rows[has_detail]])
        max_size = int(np.clip(len(unique_rows) // 5, 10, 200))
        clusters[has_detail] = _link_pairs(pairs, distances, has_detail.sum(), max_size)
    clusters = clusters[inverse]
    is_blank = clusters < 0
    clusters[is_blank] = clusters.max(initial=-1) + 1 + np.arange(is_blank.sum())
    return clusters


def find_duplicates_in(thumbnails: np.ndarray, references: np.ndarray) -> np.ndarray:
    """Return a mask of the thumbnails that have a near-duplicate in `references`."""
    if not len(thumbnails) or not len(references):
        return np.zeros(len(thumbnails), bool)
    clusters = cluster_duplicates(np.concatenate([thumbnails, references]))
    return np.isin(clusters[: len(thumbnails)], clusters[len(thumbnails) :])


def _find_close_pairs(thumbnails: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the candidate pairs, of shape (k, 2), and their distances after alignment."""
    count, index = len(thumbnails), NeighborIndex(thumbnails)
    clusters = queries = np.arange(count)
    pairs, distances = np.empty((0, 2), int), np.empty(0)
    # An image's nearest neighbors may all be in its cluster. Each round searches outside it.
    for _ in range(_SEARCH_ROUNDS):
        candidates, orientations = index.find_neighbors(queries, clusters)
        pair_ids, rows = np.unique(np.sort(candidates) @ [count, 1], return_index=True)
        rows = rows[~np.isin(pair_ids, np.sort(pairs) @ [count, 1])]
        new_distances = _measure_pairs(thumbnails, candidates[rows], orientations[rows])
        pairs = np.vstack([pairs, candidates[rows]])
        distances = np.concatenate([distances, new_distances])
        if not len(matched := candidates[rows[new_distances < _MAX_DISTANCE], 0]):
            break
        clusters = find_components(pairs[distances < _MAX_DISTANCE], count)
        queries = np.flatnonzero(np.isin(clusters, clusters[matched]))
    return pairs, distances


def _measure_pairs(images: np.ndarray, pairs: np.ndarray, orientations: np.ndarray) -> np.ndarray:
    from finetune.data.duplicates.alignment import measure_distances  # imports OpenCV

    distances = np.empty(len(pairs))
    for batch in iterate_batches(len(pairs)):
        first, second = (images[rows] for rows in pairs[batch].T)
        for orientation in range(1, 8):
            mask = orientations[batch] == orientation
            second[mask] = orient_images(second[mask], orientation)
        distances[batch] = measure_distances(first, second)
    return distances


def _link_pairs(pairs: np.ndarray, distances: np.ndarray, count: int, max_size: int) -> np.ndarray:
    """Return `count` cluster indices, lowering the threshold of each chain until it breaks up.

    A chain is a cluster that exceeds `max_size`, or is poorly separated from other images.
    """
    thresholds = np.full(count, _MAX_DISTANCE)
    while True:
        clusters = find_components(pairs[distances < thresholds[pairs].min(1)], count)
        sizes, endpoints = np.bincount(clusters)[clusters], clusters[pairs]
        is_crossing = endpoints[:, 0] != endpoints[:, 1]
        separation = np.ones(count)
        np.minimum.at(separation, endpoints[is_crossing], distances[is_crossing, None])
        can_lower = thresholds > _ROUNDING_DISTANCE
        is_crowded = (sizes > 1) & (separation[clusters] < _MIN_SEPARATION * thresholds)
        if not (is_chain := (is_crowded & can_lower) | (sizes > max_size)).any():
            return clusters
        thresholds[is_chain] = np.where(can_lower, 0.75 * thresholds, -1)[is_chain]


def has_identical_conflict(thumbnails: np.ndarray, labels: Sequence[str]) -> bool:
    """Return whether two of `thumbnails` with different labels differ only by re-encoding."""
    pixels, names = thumbnails.astype(np.int16), np.array(labels)
    return any(
        (np.abs(pixels[names != name] - image).max((1, 2)) <= _MAX_REENCODING_ERROR).any()
        for image, name in zip(pixels, names, strict=True)
    )
