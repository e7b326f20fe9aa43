"""Digests and thumbnails of a model's training images, to detect them in later datasets."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from finetune.data.duplicates.clustering import find_duplicates_in
from finetune.data.images.decode import THUMBNAIL_SIZE
from finetune.data.index import Sample
from finetune.data.targets import is_anomalous


@dataclass(frozen=True)
class Fingerprints:
    digests: frozenset[bytes] = frozenset()
    thumbnails: np.ndarray = field(
        default_factory=lambda: np.empty((0, THUMBNAIL_SIZE, THUMBNAIL_SIZE), np.uint8)
    )

    def __or__(self, other: Fingerprints) -> Fingerprints:
        thumbnails = np.concatenate([self.thumbnails, other.thumbnails])
        return Fingerprints(self.digests | other.digests, thumbnails)

    def contains(self, samples: Sequence[Sample], thumbnails: np.ndarray) -> np.ndarray:
        """Return a mask of the samples that are training images, or near-duplicates of one."""
        is_known = np.array([sample.digest in self.digests for sample in samples], bool)
        # A defective part resembles the normal ones, and is not their duplicate.
        rows = ~is_known & np.array([not is_anomalous(sample.target) for sample in samples], bool)
        is_known[rows] = find_duplicates_in(thumbnails[rows], self.thumbnails)
        return is_known
