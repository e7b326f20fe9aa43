"""Ridge regression in closed form, with leave-group-out scores that need no refitting.

With features X (n, d) and labels Y (n, k), the kernel W (d, k) minimizes |X W - Y|^2 + |W|^2. The
penalty is fixed at 1, so the scale of X sets its strength. Callers add a constant feature.

    dual, for few rows:     P = inv(X X^T + I) (n, n),    A = P Y (n, k),    W = X^T A
    primal, for many rows:  L L^T = X^T X + I (d, d),     W = inv(L L^T) X^T Y

For a group g of m rows, the residuals R_g (m, k) of a fit on all the other rows are

    dual:    R_g = inv(P_gg) A_g
    primal:  R_g = inv(I - Z_g Z_g^T) (Y_g - X_g W),    with Z = X inv(L)^T (n, d)

and its leave-group-out scores are Y_g - R_g.
"""

from collections.abc import Iterator, Sequence
from importlib import import_module
from itertools import pairwise
from types import ModuleType

import numpy as np

from finetune.heads.base import RowReader

CHUNK_SIZE = 2048  # rows
_MAX_FLOAT32_SCORES = 50_000_000  # more scores than this are stored as float16


def solve_dual(
    read_features: RowReader, read_labels: RowReader, groups: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the kernel (d, k) and the leave-group-out scores (n, k). `groups` has shape (n,)."""
    x, y = (read(np.arange(len(groups))) for read in (read_features, read_labels))
    precision = invert_regularized(compute_gram(x).astype(np.float64))
    dual = matmul(precision, y)
    scores = y - compute_left_out_residuals(precision, dual, split_by_group(groups))
    return matmul(x.T, dual.astype(np.float32)), scores.astype(np.float32)


def solve_primal(
    read_features: RowReader, read_labels: RowReader, groups: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the same as `solve_dual`, in two passes that each hold only one chunk of X."""
    blas, lapack = _import_linalg().blas, _import_linalg().lapack

    def accumulate(gram: np.ndarray, moments: np.ndarray, rows: np.ndarray, sign: int) -> None:
        """Add sign * X^T X to `gram` and sign * X^T Y to `moments`, in place."""
        for chunk in iterate_chunks(rows):
            x = read_features(chunk).T
            blas.ssyrk(sign, x, 1, gram, lower=1, overwrite_c=1)
            blas.sgemm(sign, x, read_labels(chunk).T, 1, moments, trans_b=1, overwrite_c=1)

    n, group_rows = len(groups), split_by_group(groups)
    d, k = (read(np.arange(1)).shape[1] for read in (read_features, read_labels))
    gram, moments = np.zeros((d, d), "f4", "F"), np.zeros((d, k), "f4", "F")
    accumulate(gram, moments, np.arange(n), 1)
    scores = np.empty((n, k), "f2" if n * k > _MAX_FLOAT32_SCORES else "f4")
    for rows in (rows for rows in group_rows if len(rows) > CHUNK_SIZE):  # refitting is cheaper
        other_gram, other_moments = gram.copy("F"), moments.copy("F")
        accumulate(other_gram, other_moments, rows, -1)
        kernel, _ = lapack.spotrs(_factorize_regularized(other_gram), other_moments, 1)
        for chunk in iterate_chunks(rows):
            scores[chunk] = matmul(read_features(chunk), kernel)
    cholesky = _factorize_regularized(gram)
    kernel, _ = lapack.spotrs(cholesky, moments, 1)
    for batch in _batch_groups([rows for rows in group_rows if len(rows) <= CHUNK_SIZE]):
        rows = np.concatenate(batch)
        x, y = read_features(rows), read_labels(rows)
        residuals = y - matmul(x, kernel)
        z = blas.strsm(1, cholesky, x.T, lower=1, overwrite_b=1).T
        left_out = residuals / (1 - np.einsum("ij,ij->i", z, z))[:, None]
        for start, stop in pairwise([0, *np.cumsum([*map(len, batch)])]):
            if stop - start > 1:
                complement = np.eye(stop - start) - z[start:stop] @ z[start:stop].T
                left_out[start:stop] = np.linalg.solve(complement, residuals[start:stop])
        scores[rows] = y - left_out
    return kernel, scores


def compute_left_out_residuals(
    precision: np.ndarray, dual: np.ndarray, group_rows: Sequence[np.ndarray]
) -> np.ndarray:
    """Return R (n, k), with R_g = inv(P_gg) A_g, from P (n, n) and A (n, k)."""
    residuals = dual / precision.diagonal()[:, None]
    for rows in group_rows:
        if len(rows) > 1:
            residuals[rows] = np.linalg.solve(precision[np.ix_(rows, rows)], dual[rows])
    return residuals


def split_by_group(groups: np.ndarray) -> list[np.ndarray]:
    """Return the row indices of each group, in the order of the groups' values."""
    order = np.argsort(groups, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(groups[order])) + 1)


def iterate_chunks(rows: np.ndarray) -> Iterator[np.ndarray]:
    return (rows[start : start + CHUNK_SIZE] for start in range(0, len(rows), CHUNK_SIZE))


def matmul(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return a @ b by SciPy's BLAS. NumPy has another, whose idle threads would contend with it."""
    gemm = _import_linalg().blas.get_blas_funcs("gemm", [a, b])
    trans_a, trans_b = b.flags.f_contiguous, a.flags.f_contiguous  # BLAS computes b^T a^T
    return gemm(1, b if trans_a else b.T, a if trans_b else a.T, trans_a=trans_a, trans_b=trans_b).T


def compute_gram(x: np.ndarray) -> np.ndarray:
    """Return x @ x.T, of shape (n, n), in float32."""
    return _mirror_lower_triangle(_import_linalg().blas.ssyrk(1, x.T, trans=1, lower=1))


def invert_regularized(gram: np.ndarray) -> np.ndarray:
    """Return inv(gram + I), of shape (n, n). It overwrites `gram`."""
    potri = _import_linalg().lapack.get_lapack_funcs("potri", [gram])
    return _mirror_lower_triangle(potri(_factorize_regularized(gram.T), 1, overwrite_c=1)[0])


def _factorize_regularized(gram: np.ndarray) -> np.ndarray:
    """Return the lower Cholesky factor of gram + I, in the memory of the column-major `gram`."""
    gram[np.diag_indices(len(gram))] += 1
    potrf = _import_linalg().lapack.get_lapack_funcs("potrf", [gram])
    factor, failed = potrf(gram, 1, overwrite_a=1)
    if failed:
        raise np.linalg.LinAlgError("the L2 penalty is below the rounding error")
    return factor


def _mirror_lower_triangle(lower: np.ndarray) -> np.ndarray:
    symmetric = np.add(lower, lower.T, order="C")
    np.fill_diagonal(symmetric, lower.diagonal())
    return symmetric


def _batch_groups(group_rows: Sequence[np.ndarray]) -> Iterator[list[np.ndarray]]:
    """Yield runs of whole groups, of at most CHUNK_SIZE rows in total."""
    batch: list[np.ndarray] = []
    row_count = 0
    for rows in group_rows:
        if row_count + len(rows) > CHUNK_SIZE:
            yield batch
            batch, row_count = [], 0
        batch.append(rows)
        row_count += len(rows)
    if batch:
        yield batch


def invert_cholesky_factor(matrix: np.ndarray) -> np.ndarray:
    """Return the upper triangular W with W W^T = inv(matrix), for a float32 `matrix` (k, k)."""
    linalg = _import_linalg()
    return linalg.lapack.strtri(linalg.cholesky(matrix, check_finite=False))[0]


def _import_linalg() -> ModuleType:
    """Prediction imports the heads but fits none, so it must not pay for importing SciPy."""
    return import_module("scipy.linalg")
