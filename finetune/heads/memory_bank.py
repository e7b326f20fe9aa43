"""A memory bank of normal patches. A patch's score is its cosine distance to the nearest entry.

The bank has two parts. The first is a uniform sample of patches. The second is sampled in
proportion to a power of the distance from the first, which covers rare patterns as a coreset does
(PatchCore; Roth et al., 2022), but in one linear pass. Since no entry displaces another, masking
the entries of a group gives the scores of a bank that was built without that group.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np

from finetune.data.linking import sum_earlier_in_group
from finetune.heads.linear import LinearHead

# From an image's index to its patches (rows, columns, d), each of unit length.
type PatchReader = Callable[[int], np.ndarray]

_UNIFORM_COUNT, _WEIGHTED_COUNT = 1000, 7000
_MAX_IMAGES = 400  # that contribute entries
_DISTANCE_POWER = 4
_MAX_DEVIATIONS = 3.5  # of an inlier's log score above the median


@dataclass(frozen=True)
class MemoryBank:
    patches: np.ndarray  # (k, d)
    groups: np.ndarray  # (k,): the group of each entry's image

    @classmethod
    def fit(
        cls, read: PatchReader, groups: np.ndarray, score: Callable[[np.ndarray], float], seed: int
    ) -> Self:
        """Select the entries. The images that are outliers among the others contribute none.

        Args:
            read: Returns the patches of a training image.
            groups: The group of each training image. There must be two or more.
            score: Reduces the distances (rows, columns) of an image to its score.
        """
        random = np.random.default_rng(seed)
        order = random.permutation(len(groups))
        ranks = sum_earlier_in_group(np.ones(len(order)), groups[order])  # every group contributes
        order = order[np.argsort(ranks, kind="stable")][:_MAX_IMAGES]

        def gather_entries(weights: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
            """Sample without replacement, by `weights` (images, patches)."""
            keys = random.exponential(size=weights.shape) / weights.clip(1e-30)
            selected = np.sort(np.argsort(keys, axis=None)[: min(count, np.count_nonzero(weights))])
            rows, columns = np.unravel_index(selected, weights.shape)
            patches = [_flatten_grid(read(order[n]))[columns[rows == n]] for n in np.unique(rows)]
            return np.concatenate(patches), order[rows]

        patch_count = len(_flatten_grid(read(order[0])))
        patches, images = gather_entries(np.ones((len(order), patch_count)), _UNIFORM_COUNT)
        uniform = cls(patches, groups[images])
        distances = np.stack([uniform.compute_distances(read(n), groups[n]) for n in order])
        is_inlier = ~find_outliers(np.array([*map(score, distances)]))
        if len({*groups[order[is_inlier]]}) < 2:
            is_inlier[:] = True
        weights = distances.reshape(len(order), -1) ** _DISTANCE_POWER * is_inlier[:, None]
        is_kept = np.isin(images, order[is_inlier])
        rare_patches, rare_images = gather_entries(
            weights + 1e-20 * is_inlier[:, None], _WEIGHTED_COUNT
        )
        images = np.concatenate([images[is_kept], rare_images])
        return cls(np.concatenate([patches[is_kept], rare_patches]), groups[images])

    def compute_distances(self, patches: np.ndarray, excluded_group: int) -> np.ndarray:
        """Return 1 - max(cosine) for each patch, over the entries of the other groups."""
        similarities = _flatten_grid(patches) @ self.patches.T
        similarities[:, self.groups == excluded_group] = -1
        return (1 - similarities.max(1)).clip(0).reshape(patches.shape[:-1])

    def to_head(self) -> LinearHead:
        """Return the head whose outputs are a patch's distances to every entry."""
        return LinearHead(np.ascontiguousarray(-self.patches.T), np.ones(len(self.patches), "f4"))


def find_outliers(scores: np.ndarray) -> np.ndarray:
    """Mark the scores that are far above the median, in median absolute deviations."""
    logs = np.log(scores.clip(1e-6))
    max_deviations = _MAX_DEVIATIONS * (1 + 8 / len(logs))  # a few scores may agree by chance
    deviation = 1.4826 * np.median(np.abs(logs - np.median(logs)))
    return logs > np.median(logs) + max_deviations * max(deviation, 0.05)


def _flatten_grid(patches: np.ndarray) -> np.ndarray:
    return patches.reshape(-1, patches.shape[-1])
