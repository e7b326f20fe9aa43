"""Batch augmentation. An image's random draws are a pure function of its digest and the seed."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from finetune._internal.opencv import cv2
from finetune.config.schema import AugmentConfig
from finetune.data.images.geometry import Geometry
from finetune.data.index import Sample

LUMA = np.array([0.299, 0.587, 0.114], np.float32)
MAX_ASPECT_RATIO = 4 / 3
# The columns of the matrix that `draw_uniforms` returns.
AREA, ASPECT, TOP, LEFT, HFLIP, VFLIP, ROTATION, BRIGHTNESS, CONTRAST, SATURATION = range(10)
MIX_FRACTION, MIX_KIND, PATCH_Y, PATCH_X = range(10, 14)
# The columns of the matrix that `compute_transforms` returns.
CROP_BOX, ORIENTATION, COLOR_FACTORS = slice(0, 4), slice(4, 7), slice(7, 10)


def _hash_integers(values: np.ndarray) -> np.ndarray:
    """Apply SplitMix64, which maps consecutive integers to uncorrelated ones."""
    values = values * np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def draw_uniforms(samples: Sequence[Sample], seed: int, view: int) -> np.ndarray:
    """Return (n, 14) values in [0, 1). Consecutive views of a sample alternate their flip."""

    def expand_keys(keys: np.ndarray) -> np.ndarray:
        columns = np.arange(PATCH_X + 1, dtype=np.uint64)
        bits = _hash_integers(_hash_integers(keys)[:, None] + columns)
        return ((bits >> np.uint64(40)) / 2**24).astype(np.float32)

    keys = np.frombuffer(b"".join(sample.digest[8:] for sample in samples), "<u8") ^ np.uint64(seed)
    draws = expand_keys(_hash_integers(keys) + np.uint64(view + 1))
    draws[:, HFLIP] = (expand_keys(keys)[:, HFLIP] + view / 2) % 1
    return draws


def compute_transforms(
    images: Sequence[np.ndarray], draws: np.ndarray, augment: AugmentConfig, geometry: Geometry
) -> np.ndarray:
    """Return the float32 parameters (n, 10) of each image's augmentation, in order of application.

    They are the crop's top, left, height and width; whether to reverse the rows, to reverse the
    columns and to transpose; and the factors of brightness, contrast and saturation.
    """
    crops = _compute_crops(np.array([im.shape[:2] for im in images]), draws, augment, geometry)
    rotations = (draws[:, ROTATION] * 4).astype(int) * augment.turns  # counterclockwise, of 90°
    reverses_rows = (augment.vflip & (draws[:, VFLIP] < 0.5)) ^ (rotations >= 2)
    reverses_columns = (augment.hflip & (draws[:, HFLIP] < 0.5)) ^ (rotations % 3 > 0)
    strengths = np.array([augment.brightness, augment.contrast, augment.saturation])
    factors = 1 + strengths * (2 * draws[:, [BRIGHTNESS, CONTRAST, SATURATION]] - 1)
    columns = [crops, reverses_rows, reverses_columns, rotations % 2, factors]
    return np.column_stack(columns).astype(np.float32)


def crop_images(images: Sequence[np.ndarray], transforms: np.ndarray) -> list[np.ndarray]:
    """Return a view of each image's crop box."""
    boxes = transforms[:, CROP_BOX].astype(int).tolist()
    return [im[y : y + h, x : x + w] for im, (y, x, h, w) in zip(images, boxes, strict=True)]


def augment_on_host(crops: Sequence[np.ndarray], transforms: np.ndarray, size: int) -> np.ndarray:
    """Resize, orient and color-jitter `crops`. Return uint8 of shape (n, size, size, 3).

    On a CPU, OpenCV on uint8 is many times as fast as `augment_on_device`.
    """
    batch = np.empty((len(crops), size, size, 3), np.uint8)
    for output, crop, transform in zip(batch, crops, transforms.tolist(), strict=True):
        cv2.resize(crop, (size, size), output)
        *reversals, is_transposed = transform[ORIENTATION]
        for axis in (0, 1):
            if reversals[axis]:
                cv2.flip(output, axis, output)
        if is_transposed:
            output[:] = cv2.transpose(output)
        if transform[COLOR_FACTORS] != [1, 1, 1]:
            _jitter_color(output, *transform[COLOR_FACTORS])
    return batch


def _compute_crops(
    shapes: np.ndarray, draws: np.ndarray, augment: AugmentConfig, geometry: Geometry
) -> np.ndarray:
    """Return each image's crop as [top, left, height, width]. `shapes` has shape (n, 2)."""
    extent = np.full(shapes.shape, float(geometry.size))
    position = np.full(shapes.shape, 0.5) if augment.crop == "centre" else draws[:, [TOP, LEFT]]
    if augment.crop == "resized":
        area = shapes.prod(1) * (augment.min_area + (1 - augment.min_area) * draws[:, AREA])
        stretch = MAX_ASPECT_RATIO ** (draws[:, ASPECT] - 0.5)
        extent = np.sqrt(area)[:, None] * np.stack([stretch, 1 / stretch], 1)
        extent /= np.maximum(1, (extent / shapes).max(1, keepdims=True))
    extent = extent.round().clip(1, shapes).astype(int)
    corner = (position * (shapes - extent + 1)).astype(int).clip(0, shapes - extent)
    return np.hstack([corner, extent])


def _jitter_color(image: np.ndarray, brightness: float, contrast: float, saturation: float) -> None:
    """In place, scale the saturation, then set x = brightness * (mean + contrast * (x - mean))."""
    if saturation != 1:
        cv2.transform(image, saturation * np.eye(3) + (1 - saturation) * LUMA, image)
    flat = image.reshape(len(image), -1)
    offset = cv2.mean(flat)[0] * brightness * (1 - contrast)
    cv2.addWeighted(flat, brightness * contrast, flat, 0, offset, flat)


def plan_mixing(draws: np.ndarray, augment: AugmentConfig) -> np.ndarray:
    """Return (n, 4): CutMix (1) or mixup (0), the partner's fraction, and the patch's y and x."""
    from scipy.special import betaincinv

    cutmix_probability = 0.5 if augment.mixup and augment.cutmix else bool(augment.cutmix)
    is_cutmix = draws[:, MIX_KIND] < cutmix_probability
    alpha = np.where(is_cutmix, augment.cutmix, augment.mixup)
    fraction = betaincinv(alpha, alpha, draws[:, MIX_FRACTION] / 2)  # Beta(alpha, alpha) below 0.5
    return np.column_stack([is_cutmix, fraction, draws[:, [PATCH_Y, PATCH_X]]]).astype(np.float32)


def mix_batch(inputs: Any, targets: Any, plan: Any, ops: Any = np) -> tuple[Any, Any]:
    """Mix each float32 image or feature map with the previous one, as `plan_mixing` chose.

    `ops` is the module that computes: NumPy, or `keras.ops` for tensors.
    """

    def interpolate_with_previous(values: Any, weights: Any) -> Any:
        return values + weights * (ops.concatenate([values[-1:], values[:-1]]) - values)

    is_cutmix, fraction, patch_y, patch_x = (plan[:, column, None] for column in range(4))
    mask = ops.reshape(fraction, (-1, *[1] * (len(inputs.shape) - 1)))
    if len(inputs.shape) == 4:
        side = ops.sqrt(fraction)

        def build_axis_mask(length: int, position: Any) -> Any:
            centers = (np.arange(length, dtype=np.float32) + 0.5) / length
            distances = ops.abs(position * (1 - side) + side / 2 - centers)
            return ops.where(distances < side / 2, np.float32(1), np.float32(0))

        rows, columns = map(build_axis_mask, inputs.shape[1:3], (patch_y, patch_x), strict=True)
        patch = rows[:, :, None, None] * columns[:, None, :, None]
        mask = mask + is_cutmix[..., None, None] * (patch - mask)
        fraction = ops.mean(mask, (1, 2))
    return interpolate_with_previous(inputs, mask), interpolate_with_previous(targets, fraction)
