"""Image sequences: frames of one scene that are not near-duplicates, yet leak their labels."""

import numpy as np

from finetune.heads import ridge
from finetune.heads.base import FeatureSet

MIN_SIMILARITY = 0.7  # the cosine of two neighbors in a sequence
MIN_LINKED_FRACTION = 0.45  # of images with such a neighbor, for the set to consist of sequences
MAX_SEQUENCE_LENGTH = 50
_MIN_EXCESS_SIMILARITY = 0.15  # above the median cosine within the stratum
# Around an image of a sequence, the cosine distance at least doubles within ten neighbors.
_GAP_NEIGHBORS, _GAP_RATIO = 10, 0.5


def merge_sequences(
    features: FeatureSet, subset: np.ndarray, gram: np.ndarray
) -> tuple[np.ndarray, int]:
    """Return the groups (n,) merged by image sequence, and the number of images in sequences.

    Leaving out an image's nearest neighbors lowers any metric, so nothing is merged unless
    sequences are common. `features` must be standardized. `gram` is the Gram matrix of its rows
    `subset`, which shows how similar the images of different strata can be.
    """
    strata, groups, norms = features.strata, features.groups, np.sqrt(gram.diagonal()).clip(1e-12)
    across = np.where(strata[subset] != strata[subset, None], gram / norms / norms[:, None], 0)
    min_similarity = max(MIN_SIMILARITY, float(np.quantile(across.max(1), 0.9)))
    links, gaps = [], np.ones(len(groups))
    for stratum in ridge.split_by_group(strata):
        max_length = min(MAX_SEQUENCE_LENGTH, len(stratum) * 2 // 3)  # leaves a third to fit on
        for rows in ridge.iterate_chunks(stratum):
            x = features.read(rows)
            x /= np.linalg.norm(x, axis=1, keepdims=True).clip(1e-12)
            cosines = ridge.compute_gram(x) * (groups[rows] != groups[rows, None])
            # In a class whose images are all similar, similarity is no evidence of a sequence.
            threshold = max(min_similarity, float(np.median(cosines)) + _MIN_EXCESS_SIMILARITY)
            gaps[rows] = _measure_gaps(cosines, max_length)
            nearest = np.argpartition(-cosines, min(3, len(rows) - 1), 1)[:, :4]
            for row, column in np.argwhere(np.take_along_axis(cosines, nearest, 1) > threshold):
                neighbor = nearest[row, column]
                links.append((-cosines[row, neighbor], rows[row], rows[neighbor], max_length))
    linked = list({link[1] for link in links})
    # In a densely sampled class, such as a digit, images have close neighbors but no gap.
    if len(linked) < MIN_LINKED_FRACTION * len(groups) or np.median(gaps[linked]) > _GAP_RATIO:
        return groups, 0
    merged = groups.copy()
    members = {int(groups[rows[0]]): rows for rows in ridge.split_by_group(groups)}
    for _, first, second, max_length in sorted(links):  # the most similar pairs first
        target, source = merged[first], merged[second]
        if target != source and len(members[target]) + len(members[source]) <= max_length:
            merged[members[source]] = target
            members[target] = np.concatenate([members[target], members.pop(source)])
    return merged, len(linked)


def _measure_gaps(cosines: np.ndarray, max_length: int) -> np.ndarray:
    """Return for each row the least ratio of a neighbor's distance to a later neighbor's."""
    distances = np.sort(1 - cosines, 1)[:, : max_length + _GAP_NEIGHBORS].clip(1e-6)
    ranks = np.arange(distances.shape[1])
    later = np.minimum(ranks + _GAP_NEIGHBORS - 1, ranks[-1])
    return np.asarray((distances / distances[:, later]).min(1))
