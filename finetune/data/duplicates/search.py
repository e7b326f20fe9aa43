"""Approximate nearest neighbors by low-frequency DCT descriptors, under flips and rotations."""

import math
from collections.abc import Iterator
from functools import cache

import numpy as np

_FREQUENCIES = 8  # along each axis
_CELL_SIZE, _PROBE_COUNT = 500, 24  # the images in a cell, and the cells that a query searches
_CANDIDATES_PER_CELL, _SHORTLIST_SIZE, _NEIGHBOR_COUNT = 4, 32, 3
_MIN_SIMILARITY = 0.6  # the correlation from which a pair is aligned and compared
_BATCH_SIZE = 256  # thumbnails that fit in the CPU cache


def iterate_batches(count: int) -> Iterator[slice]:
    return (slice(start, start + _BATCH_SIZE) for start in range(0, count, _BATCH_SIZE))


def orient_images(images: np.ndarray, orientation: int) -> np.ndarray:
    """Apply one of a square's 8 symmetries. The bits are: flip y (1), flip x (2), transpose (4)."""
    images = images[..., :: -1 if orientation & 1 else 1, :: -1 if orientation & 2 else 1]
    return images.swapaxes(-1, -2) if orientation & 4 else images


class NeighborIndex:
    """An inverted file index. Up to 1,500 images, a query probes every cell in every orientation.

    Each image is stored in the cell of its nearest centroid, in the orientation that matches it.
    The first thumbnails are the centroids, so the order of `thumbnails` should be arbitrary.
    """

    def __init__(self, thumbnails: np.ndarray) -> None:
        count, self._thumbnails = len(thumbnails), thumbnails
        self._descriptors = np.empty((count, 8, _FREQUENCIES**2), "f4")
        for batch in iterate_batches(count):
            descriptors = _compute_descriptors(thumbnails[batch])[:, 0]
            self._descriptors[batch] = _expand_orientations(descriptors)
        centroids = self._descriptors[: math.ceil(count / _CELL_SIZE), 0]
        probes = np.empty((count, min(_PROBE_COUNT, 8 * len(centroids))), np.int32)
        for batch in iterate_batches(count):
            similarity = self._descriptors[batch].reshape(-1, centroids.shape[1]) @ centroids.T
            probes[batch] = _find_top_k(similarity.reshape(-1, 8 * len(centroids)), probes.shape[1])
        self._orientations, self._cells = np.divmod(probes, len(centroids))  # (count, probes)

    def find_neighbors(self, queries: np.ndarray, clusters: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return (k, 2) pairs of a query and a neighbor in another cluster, and k orientations.

        An orientation maps the neighbor onto the query.
        """
        scores, candidates = self._probe_cells(queries, clusters)
        results = []
        for batch in iterate_batches(len(queries)):
            query, shortlist = queries[batch, None], _find_top_k(scores[batch], _SHORTLIST_SIZE)
            neighbors = np.take_along_axis(candidates[batch], shortlist, 1)
            probed = self._orientations[query, shortlist // _CANDIDATES_PER_CELL]
            orientations = _build_orientation_table()[probed, self._orientations[neighbors, 0]]
            tangents = _compute_descriptors(self._thumbnails[queries[batch]])
            similarity = _correlate_tangents(tangents, self._descriptors[neighbors, orientations])
            similarity[np.take_along_axis(scores[batch], shortlist, 1) < 0] = 0
            best = np.arange(len(query))[:, None], _find_top_k(similarity, _NEIGHBOR_COUNT)
            rows = np.stack(np.broadcast_arrays(query, neighbors[best], orientations[best]), -1)
            results.append(rows[similarity[best] > _MIN_SIMILARITY])
        triples = np.concatenate(results)
        return triples[:, :2], triples[:, 2]

    def _probe_cells(self, queries: np.ndarray, clusters: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return the correlations and indices of the best images in each query's probed cells."""
        cells = self._cells[queries].ravel()
        scores = np.full((len(cells), _CANDIDATES_PER_CELL), -1, "f4")
        candidates = np.zeros(scores.shape, np.int32)
        probes_by_cell = np.split(np.argsort(cells, stable=True), np.cumsum(np.bincount(cells)))
        for cell, probes in enumerate(probes_by_cell):
            members = np.flatnonzero(self._cells[:, 0] == cell)
            stored = self._descriptors[members, self._orientations[members, 0]].T
            for batch in iterate_batches(len(probes) if len(members) else 0):
                row, column = np.divmod(probe := probes[batch], self._cells.shape[1])
                query = queries[row]
                similarity = self._descriptors[query, self._orientations[query, column]] @ stored
                similarity[clusters[query, None] == clusters[members]] = -1
                for k in range(_CANDIDATES_PER_CELL):
                    best = np.arange(len(query)), similarity.argmax(1)
                    scores[probe, k], candidates[probe, k] = similarity[best], members[best[1]]
                    similarity[best] = -1
        return scores.reshape(len(queries), -1), candidates.reshape(len(queries), -1)


def _compute_descriptors(thumbnails: np.ndarray) -> np.ndarray:
    """Return (n, 5, 8, 8): unit-norm DCT coefficients, then their tangents for shift and scale.

    A sine window downweights the borders, which cropping changes.
    """
    side = thumbnails.shape[-1]
    angles, frequencies = (np.arange(side) + 0.5) * np.pi / side, np.arange(_FREQUENCIES)
    cosines = np.cos(frequencies[:, None] * angles) * np.sin(angles)
    derivatives = np.gradient(cosines, angles, axis=1)
    basis = np.vstack([cosines, derivatives, derivatives * (angles - np.pi / 2)]).astype("f4")
    images, window = thumbnails.astype("f4"), basis[0] / basis[0].sum()
    images -= (images @ window @ window)[:, None, None]
    blocks = (basis @ images @ basis.T).reshape(len(images), 3, _FREQUENCIES, 3, _FREQUENCIES)
    dct = blocks.swapaxes(2, 3)[:, [0, 0, 1, 0, 2], [0, 1, 0, 2, 0]]
    dct *= np.hypot(frequencies[:, None], frequencies) ** 0.3  # or the lowest would dominate
    return np.asarray(dct / np.linalg.norm(dct[:, :1], axis=(2, 3), keepdims=True).clip(1e-6))


def _expand_orientations(dct: np.ndarray) -> np.ndarray:
    """Map (n, 8, 8) coefficients to (n, 8 orientations, 64). A flip negates odd frequencies."""
    signs = (-1) ** np.arange(_FREQUENCIES, dtype="f4")
    flips = [dct * np.outer(signs ** (bits & 1), signs ** (bits >> 1)) for bits in range(4)]
    return np.stack([*flips, *(flip.swapaxes(1, 2) for flip in flips)], 1).reshape(len(dct), 8, -1)


@cache
def _build_orientation_table() -> np.ndarray:
    """Entry [a, b] orients image B onto image A, if A oriented by a matches B oriented by b."""
    square = np.arange(4).reshape(2, 2)
    table = np.empty((8, 8), int)
    for a, relative in np.ndindex(8, 8):
        result = orient_images(orient_images(square, relative), a)
        table[a, next(b for b in range(8) if (orient_images(square, b) == result).all())] = relative
    return table


def _correlate_tangents(tangents: np.ndarray, neighbors: np.ndarray) -> np.ndarray:
    """Return (n, k) correlations with `neighbors` (n, k, 64) after the best small shift and scale.

    With T (5, 64) from `_compute_descriptors` and p = T y, it is sqrt(p' inv(T T' + ridge) p).
    """
    span = tangents.reshape(*tangents.shape[:2], -1)
    products = span @ neighbors.swapaxes(1, 2)
    gram = span @ span.swapaxes(1, 2) + np.diag(np.array([1e-6, 1, 1, 1, 1], "f4"))
    return np.asarray(np.sqrt((products * (np.linalg.inv(gram) @ products)).sum(1).clip(0)))


def _find_top_k(scores: np.ndarray, k: int) -> np.ndarray:
    """Return the columns of each row's `k` highest scores, in descending order."""
    columns = np.argpartition(-scores, k - 1)[:, :k]
    return np.take_along_axis(columns, np.argsort(-np.take_along_axis(scores, columns, 1)), 1)
