"""The augmentation inside a training step. Every operation has a GPU kernel and an XLA kernel."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from finetune.data.augmentation import COLOR_FACTORS, CROP_BOX, LUMA, ORIENTATION, mix_batch


def augment_batch(batch: dict[str, Any], size: int) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Return (inputs, targets, sample weights) for an element of `create_training_dataset`."""
    inputs, targets = batch["inputs"], batch["targets"]
    if isinstance(inputs, tuple):
        pixels, transforms = inputs
        inputs = augment_on_device(pixels, transforms, size)
    if "mixing" in batch:
        values = tf.cast(inputs, tf.float32)
        inputs, targets = mix_batch(values, targets, batch["mixing"], keras.ops)
    return inputs, targets[:, :-1], targets[:, -1]


def augment_on_device(pixels: tf.Tensor, transforms: tf.Tensor, size: int) -> tf.Tensor:
    """Return the images of `augment_on_host` as float32, for a batch of a `CropLoader`."""
    heights, widths = (transforms[:, CROP_BOX][:, column, None] for column in (2, 3))
    reverses_rows, reverses_columns, is_transposed = (
        transforms[:, ORIENTATION][:, column, None] for column in range(3)
    )
    # Indices are computed in float32, because TensorFlow runs int32 arithmetic on the host.
    top, bottom, row_weights = _find_neighbors(heights, reverses_rows, size)
    left, right, column_weights = _find_neighbors(widths, reverses_columns, size)
    values = tf.cast(pixels, tf.float32)

    def interpolate_columns(rows: tf.Tensor) -> tf.Tensor:
        offsets = (rows * widths)[:, :, None]
        first, second = (
            tf.gather(values, tf.cast(offsets + columns[:, None], tf.int64), axis=1, batch_dims=1)
            for columns in (left, right)
        )
        return first + column_weights[:, None, :, None] * (second - first)

    upper, lower = interpolate_columns(top), interpolate_columns(bottom)
    images = upper + row_weights[:, :, None, None] * (lower - upper)
    images += is_transposed[..., None, None] * (tf.transpose(images, (0, 2, 1, 3)) - images)
    return _jitter_color(images, transforms[:, COLOR_FACTORS])


def _find_neighbors(lengths: tf.Tensor, is_reversed: tf.Tensor, size: int) -> tuple[Any, ...]:
    """Return the two source indices of each output pixel on one axis, and the second's weight."""
    centers = (np.arange(size, dtype=np.float32) + 0.5) / size
    positions = (is_reversed * (1 - 2 * centers) + centers) * lengths - 0.5
    positions = tf.minimum(tf.maximum(positions, 0.0), lengths - 1)
    first = tf.floor(positions)
    return first, tf.minimum(first + 1, lengths - 1), positions - first


def _jitter_color(images: tf.Tensor, factors: tf.Tensor) -> tf.Tensor:
    brightness, contrast, saturation = (factors[:, n, None, None, None] for n in range(3))
    gray = tf.reduce_sum(images * LUMA, -1, keepdims=True)
    images = tf.clip_by_value(gray + saturation * (images - gray), 0.0, 255.0)
    mean = tf.reduce_mean(images, (1, 2, 3), keepdims=True)
    return tf.clip_by_value(brightness * (mean + contrast * (images - mean)), 0.0, 255.0)
