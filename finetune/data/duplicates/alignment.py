"""Affine registration of thumbnail pairs, and the distance between their high frequencies."""

from functools import cache

import numpy as np

from finetune._internal.opencv import cv2

# From coarse to fine: the side, the blur's sigma, the iterations, and the largest distance.
_PYRAMID = ((10, 0.55, 2, 0.35), (20, 0.55, 2, 0.22), (40, 0.7, 1, 1.0))
_MAX_DISPLACEMENT = 0.5  # of a corner, in coordinates from -1 to 1
_BORDER = 0.18  # in the same coordinates; a rotation or shift may have left a fill color there
_NOISE_VARIANCE = 4.0  # in squared gray levels
_MIN_DETAIL_FRACTION = 0.02  # detail in less of the area is not evidence of a match


def measure_distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return a distance for each pair of (n, side, side) images: 0 if equal, 1 if unrelated."""
    result, active = np.ones(len(first)), np.arange(len(first))
    warps = np.zeros((len(first), 2, 3), "f4")
    for side, sigma, iteration_count, max_distance in _PYRAMID:
        blur = _build_blur_matrix(first.shape[-1], side, sigma)
        fixed, moving = (_filter_images(blur, x[active].astype("f4")) for x in (first, second))
        warps = _refine_warps(fixed, moving, warps, iteration_count)
        distances = _compare_detail(fixed, moving, warps)
        is_close = (distances < max_distance) & (np.abs(warps).sum(2).max(1) < _MAX_DISPLACEMENT)
        active, warps, distances = active[is_close], warps[is_close], distances[is_close]
        if not len(active):
            break
    result[active] = distances
    return result


@cache
def _build_blur_matrix(side: int, output_side: int, sigma: float) -> np.ndarray:
    """Return the (output_side, side) matrix of a Gaussian blur and resize along one axis."""
    offsets = (np.arange(output_side)[:, None] + 0.5) - (np.arange(side) + 0.5) * output_side / side
    weights = np.exp(-0.5 * (offsets / sigma) ** 2).round(6)  # denormal numbers are slow
    return np.asarray(weights / weights.sum(1, keepdims=True), "f4")


def _filter_images(matrix: np.ndarray, images: np.ndarray) -> np.ndarray:
    """Apply a separable filter: matrix @ image @ matrix.T."""
    rows = images.reshape(-1, images.shape[-1]) @ matrix.T
    return np.asarray(matrix @ rows.reshape(len(images), -1, len(matrix)))


@cache
def _build_grid(side: int) -> np.ndarray:
    """Return the homogeneous pixel coordinates (x, y, 1) in [-1, 1], of shape (3, side * side)."""
    y, x = (np.indices((side, side)).reshape(2, -1) + 0.5) * 2 / side - 1
    return np.array([x, y, np.ones_like(x)], "f4")


def _warp_images(images: np.ndarray, warps: np.ndarray) -> tuple[np.ndarray, ...]:
    """Sample at (identity + warp) @ grid. Return the pixels and their source x and y, flattened."""
    count, side, _ = images.shape
    to_pixels = (warps + np.eye(2, 3, dtype="f4")) * (side / 2)
    to_pixels[..., 2] += (side - 1) / 2
    x, y = ((to_pixels[:, axis] @ _build_grid(side)).clip(0, side - 1) for axis in (0, 1))
    offsets = side * np.arange(count, dtype="f4")[:, None]  # stacked images need only one call
    return cv2.remap(images.reshape(-1, side), x, y + offsets, cv2.INTER_LINEAR), x, y


def _refine_warps(
    fixed: np.ndarray, moving: np.ndarray, warps: np.ndarray, iteration_count: int
) -> np.ndarray:
    """Run Lucas-Kanade on `warps` (n, 2, 3), jointly with a quadratic tone curve.

    Each iteration regresses the warped image on 6 affine terms of `fixed`, and on (x, x^2, 1).
    """
    count, side, _ = fixed.shape
    grid, fixed, moving = _build_grid(side), _standardize_images(fixed), _standardize_images(moving)
    derivative = np.gradient(np.eye(side, dtype="f4"), axis=0) * (side / 2)
    window = ((1 - _BORDER - np.abs(grid[:2])) * 4).clip(0, 1).prod(0)
    jacobian = np.empty((count, 9, side * side), "f4")
    np.multiply((fixed @ derivative.T).reshape(count, 1, -1), grid, jacobian[:, :3])
    np.multiply((derivative @ fixed).reshape(count, 1, -1), grid, jacobian[:, 3:6])
    pixels = fixed.reshape(count, -1)
    jacobian[:, 6], jacobian[:, 7], jacobian[:, 8] = pixels, pixels**2, 1
    weighted = jacobian * window
    damping = np.eye(9, dtype="f4") * (3e-4 * side * side)
    inverse_hessian = np.linalg.inv(weighted @ jacobian.swapaxes(1, 2) + damping)
    for _ in range(iteration_count):
        step = (inverse_hessian @ (weighted @ _warp_images(moving, warps)[0][..., None]))[..., 0]
        warps = warps - (step[:, :6] / step[:, 6:7].clip(0.3)).reshape(-1, 2, 3)
    return warps


def _standardize_images(images: np.ndarray) -> np.ndarray:
    centered = images - images.mean((1, 2), keepdims=True)
    return np.asarray(centered / np.sqrt((centered**2).mean((1, 2), keepdims=True) + 1e-3))


def _compare_detail(fixed: np.ndarray, moving: np.ndarray, warps: np.ndarray) -> np.ndarray:
    """Return 1 minus the mean correlation of high-pass filtered patches.

    All patches above the noise level weigh the same, so one strong edge cannot dominate texture.
    """
    side = fixed.shape[-1]
    warped, x, y = _warp_images(moving, warps)
    is_interior = (np.abs(_build_grid(side)[:2]) < 1 - 5 / side).all(0)
    is_valid = is_interior & (np.minimum(x, y) > 1.9) & (np.maximum(x, y) < side - 2.9)
    mask, warped = is_valid.astype("f4").reshape(fixed.shape), warped.reshape(fixed.shape)
    blur, pooling = _build_blur_matrix(side, side, 1), _build_blur_matrix(side, side // 4, 0.5)
    a, b = ((images - _filter_images(blur, images)) * mask for images in (fixed, warped))
    ab, aa, bb, area = (_filter_images(pooling, term) for term in (a * b, a * a, b * b, mask))
    energy = np.sqrt(aa * bb) + 1e-6
    weight = area * energy / (energy + _NOISE_VARIANCE * area)
    total_weight = np.maximum(weight.sum((1, 2)), _MIN_DETAIL_FRACTION * area.sum((1, 2)) + 1e-6)
    return np.asarray(1 - (weight * ab / energy).sum((1, 2)) / total_weight)
