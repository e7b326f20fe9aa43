"""Convolutions that avoid the gradients that TensorFlow computes slowly on a CPU."""

from typing import Any

import numpy as np
import tensorflow as tf
from numpy.lib.stride_tricks import sliding_window_view

from finetune.runtimes import gpu

type Strides = tuple[int, int]
_MAX_IM2COL_POSITIONS = 144  # in the output feature map


def convolve(
    x: tf.Tensor, kernel: tf.Tensor, strides: Strides, padding: str, training: bool
) -> Any:
    """`tf.nn.conv2d` of x (n, h, w, c) with a kernel (rows, columns, c / groups, filters)."""
    if not training or gpu.find_gpu():
        return tf.nn.conv2d(x, kernel, strides, padding)
    rows, columns, channels, filters = kernel.shape
    if (groups := x.shape[-1] // channels) > 1:
        # Only oneDNN has the gradient of a grouped convolution, and XLA's is far slower than this.
        mask = np.kron(np.eye(groups, dtype="f4"), np.ones((channels, filters // groups), "f4"))
        kernel = tf.tile(kernel, (1, 1, groups, 1)) * tf.cast(mask, kernel.dtype)
    if (rows, columns) == (1, 1) and strides != (1, 1) and channels % 8:
        # On AVX2, oneDNN's gradient of such a strided kernel is sometimes wrong.
        x, strides = x[:, :: strides[0], :: strides[1]], (1, 1)
    is_symmetric = padding == "VALID" or (strides == (1, 1) and rows % 2 and columns % 2)
    is_small = x.shape[1] * x.shape[2] <= _MAX_IM2COL_POSITIONS * strides[0] * strides[1]
    if x.dtype == tf.bfloat16 and is_symmetric and is_small:
        return _convolve_with_im2col_gradient(x, kernel, strides, padding)
    return tf.nn.conv2d(x, kernel, strides, padding)


# TensorFlow never frees a graph that has a custom gradient, so this one is small and shared.
@tf.function(autograph=False)
def _convolve_with_im2col_gradient(x: Any, kernel: Any, strides: Strides, padding: str) -> Any:
    rows, columns, _, filters = kernel.shape

    @tf.custom_gradient
    def run_forward(x: tf.Tensor, kernel: tf.Tensor) -> Any:
        def compute_gradients(dy: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            # On small maps, d(kernel) = patches^T dy is twice as fast as oneDNN's kernel.
            patches = _extract_patches(x, (rows, columns), strides, padding)
            dkernel = tf.matmul(patches, tf.reshape(dy, (-1, filters)), transpose_a=True)
            dx = tf.nn.conv2d_transpose(dy, kernel, tf.shape(x), strides, padding)
            return dx, tf.reshape(dkernel, kernel.shape)

        return tf.nn.conv2d(x, kernel, strides, padding), compute_gradients

    return run_forward(x, kernel)


def _extract_patches(x: tf.Tensor, window: tuple[int, int], strides: Strides, padding: str) -> Any:
    """Return the im2col matrix, of shape (n * output positions, window area * channels)."""
    if padding == "SAME":
        x = tf.pad(x, [(0, 0), *((length // 2,) * 2 for length in window), (0, 0)])
    _, height, width, channels = x.shape
    positions = np.arange(height * width).reshape(height, width)
    indices = sliding_window_view(positions, window)[:: strides[0], :: strides[1]].ravel()
    patches = tf.gather(tf.reshape(x, (-1, height * width, channels)), indices, axis=1)
    return tf.reshape(patches, (-1, window[0] * window[1] * channels))


def convolve_depthwise(x: Any, kernel: Any, strides: Strides, padding: str, training: bool) -> Any:
    # In bfloat16 the gradients take four times as long, and accumulate with too few bits.
    dtype = tf.float32 if training and x.dtype == tf.bfloat16 else x.dtype
    y = tf.nn.depthwise_conv2d(tf.cast(x, dtype), tf.cast(kernel, dtype), (1, *strides, 1), padding)
    return tf.cast(y, x.dtype)
