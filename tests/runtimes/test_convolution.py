import numpy as np
import pytest
import tensorflow as tf

from finetune.runtimes.convolution import convolve


@pytest.mark.parametrize(
    ("window", "stride", "padding"),
    [
        ((3, 3), (1, 1), "SAME"),
        ((1, 7), (1, 1), "SAME"),
        ((2, 2), (1, 1), "SAME"),
        ((3, 3), (2, 2), "SAME"),
        ((3, 3), (2, 2), "VALID"),
        ((1, 1), (2, 1), "VALID"),
    ],
)
def test_im2col_gradients_match_tensorflow(window, stride, padding):
    random = np.random.default_rng(0)
    x, kernel = (
        tf.constant(random.normal(size=s), "float32") for s in [(2, 8, 7, 3), (*window, 3, 4)]
    )

    @tf.function(autograph=False)
    def compute_gradients(dtype):
        y = convolve(tf.cast(x, dtype), tf.cast(kernel, dtype), stride, padding, training=True)
        return tf.gradients(y * y, [x, kernel])

    for actual, expected in zip(*map(compute_gradients, ("bfloat16", "float32")), strict=True):
        assert np.linalg.norm(actual - expected) < 0.02 * np.linalg.norm(expected)
