"""A graph as fused TensorFlow operations, in any precision, with BatchNorm folded.

It reads the layers' variables, so nothing is copied back and the saved model keeps built-in layers.
"""

import math
from collections.abc import Callable
from contextlib import ExitStack
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import keras
import tensorflow as tf
from keras import layers

from finetune._internal.keras_private import get_sublayers
from finetune.backbones.graph import Call, Graph
from finetune.runtimes import gpu, rewrites
from finetune.runtimes.convolution import convolve, convolve_depthwise

_ATTENTION_OPS = SimpleNamespace(
    reshape=tf.reshape, transpose=tf.transpose, matmul=tf.matmul, softmax=tf.nn.softmax
)


class FoldedGraph:
    """A graph as a function of tensors.

    Args:
        dtype: The type to compute in.
        track_weights: Fold and cast the weights on every call, rather than once.
        batchnorm: With "train", BatchNorm uses and updates batch statistics during training.
    """

    def __init__(
        self, graph: Graph, dtype: str, track_weights: bool = False, batchnorm: str = "frozen"
    ):
        self.graph = graph
        self.dtype = dtype
        self.track_weights = track_weights
        self.batchnorm = batchnorm
        self._constants: dict[object, list[tf.Tensor]] = {}
        self._scalings = rewrites.find_foldable_scalings(graph)

    def __call__(self, x: tf.Tensor, training: bool = False) -> tf.Tensor:
        def uses_batch_statistics(call: Call) -> bool:
            is_batchnorm = isinstance(call.op, layers.BatchNormalization)
            return training and self.batchnorm == "train" and is_batchnorm

        scalings = {k: v for k, v in self._scalings.items() if not uses_batch_statistics(v)}
        folded_calls = set(scalings.values())

        def apply_call(call: Call, args: tuple, kwargs: dict) -> Any:
            op, x = call.op, (*args, *kwargs.values())[0]
            if call in folded_calls or isinstance(op, layers.Identity):
                return x
            if rewrites.is_linear(call):
                return self._apply_linear(call, scalings.get(call), x, training)
            if isinstance(op, layers.Activation):
                return _apply_activation(op.activation, x)
            if rewrites.is_scaling(call) and uses_batch_statistics(call):
                if x.shape.rank == 4:
                    return _apply_fused_batchnorm(op, x)
                return self._call_keras(op, x, training=True)
            if rewrites.is_scaling(call):
                scale, shift = self._get_weights(call, lambda: rewrites.compute_scale_and_shift(op))
                return tf.nn.bias_add(x * scale, shift)
            if rewrites.is_per_channel(op):  # with a bias; LiteRT's converter fails on its einsum
                kernel, bias = self._get_weights(call, lambda: (op.kernel, op.bias))
                return x * kernel + bias
            is_frozen_layer_norm = not self.track_weights and rewrites.is_standard_layer_norm(call)
            if is_frozen_layer_norm and x.shape.rank > 2 and gpu.supports_xla():
                gamma, beta = map(tf.convert_to_tensor, (op.gamma, op.beta))
                return _compile_layer_norm(tuple(x.shape), x.dtype, op.epsilon)(x, gamma, beta)
            if rewrites.is_self_attention(call):
                return rewrites.compute_attention(op, x, _ATTENTION_OPS, self._apply_projection)
            return self._call_keras(op, *args, **kwargs)

        return self.graph.run(tf.cast(x, self.dtype), apply_call)

    def _get_weights(self, key: object, compute: Callable[[], tuple]) -> list[tf.Tensor]:
        """Return `compute()` in `dtype`. Constant weights are computed once, outside the trace."""
        if self.track_weights or tf.distribute.has_strategy():
            return [tf.cast(weight, self.dtype) for weight in compute()]
        if key not in self._constants:
            with tf.init_scope():
                self._constants[key] = [tf.cast(weight, self.dtype) for weight in compute()]
        return self._constants[key]

    def _apply_linear(self, call: Call, scaling: Call | None, x: Any, training: bool) -> tf.Tensor:
        op, scale = call.op, None
        if self.track_weights and scaling and math.prod(op.kernel.shape) > 2**19:
            # While a large kernel trains on small feature maps, scaling the maps is cheaper.
            kernel, bias = rewrites.fold_weights(call, None)
            scale, shift = rewrites.compute_scale_and_shift(scaling.op)
            weights = kernel, bias * scale + shift, scale
            kernel, bias, scale = self._get_weights(call, lambda: weights)
        else:
            kernel, bias = self._get_weights(call, lambda: rewrites.fold_weights(call, scaling))

        # Without oneDNN, TensorFlow fuses BiasAdd into a kernel that rejects grouped convolutions.
        add_bias = tf.add if getattr(op, "groups", 1) > 1 else tf.nn.bias_add

        def add_bias_and_activate(y: tf.Tensor) -> tf.Tensor:
            if scaling or op.use_bias:
                y = add_bias(y if scale is None else y * scale, bias)
            return _apply_activation(op.activation, y)

        if isinstance(op, layers.Dense):
            return _apply_to_rows(x, lambda rows: add_bias_and_activate(rows @ kernel))
        convolution = convolve if isinstance(op, layers.Conv2D) else convolve_depthwise
        y = convolution(x, kernel, tuple(op.strides), op.padding.upper(), training)
        return add_bias_and_activate(y)

    def _apply_projection(self, x: tf.Tensor, dense: Any, get_weights: Any) -> tf.Tensor:
        kernel, bias = self._get_weights(id(dense), get_weights)
        return _apply_to_rows(x, lambda rows: tf.nn.bias_add(rows @ kernel, bias))

    def _call_keras(self, op: Any, *args: Any, **kwargs: Any) -> Any:
        """Call the layer itself, under a temporary dtype policy."""
        is_mixed = isinstance(op, keras.Layer) and self.dtype != "float32"
        with ExitStack() as stack:
            for layer in get_sublayers(op) if is_mixed else ():
                stack.callback(setattr, layer, "dtype_policy", layer.dtype_policy)
                layer.dtype_policy = f"mixed_{self.dtype}"
            return op(*args, **kwargs)


def _apply_fused_batchnorm(op: layers.BatchNormalization, x: tf.Tensor) -> tf.Tensor:
    """Normalize by the batch's statistics, in one kernel where Keras uses a dozen."""
    gamma, beta = rewrites.get_gamma_and_beta(op)
    y, *statistics = tf.compat.v1.nn.fused_batch_norm(x, gamma, beta, epsilon=op.epsilon)
    for moving, current in zip((op.moving_mean, op.moving_variance), statistics, strict=True):
        moving.assign(op.momentum * moving + (1 - op.momentum) * current)
    return y


@lru_cache(32)
def _compile_layer_norm(shape: tuple[int, ...], dtype: tf.DType, epsilon: float) -> Any:
    """XLA makes one pass over memory instead of seven. For other layers it is slower on a CPU."""

    @tf.function(jit_compile=True, autograph=False)
    def normalize_rows(x: tf.Tensor, gamma: tf.Tensor, beta: tf.Tensor) -> tf.Tensor:
        rows = tf.cast(x, tf.float32)
        rows -= tf.reduce_mean(rows, -1, keepdims=True)
        rows *= tf.math.rsqrt(tf.reduce_mean(rows * rows, -1, keepdims=True) + epsilon)
        return tf.cast(rows * gamma + beta, dtype)

    return normalize_rows


def _apply_to_rows(x: tf.Tensor, function: Callable[[tf.Tensor], tf.Tensor]) -> tf.Tensor:
    """TensorFlow fuses a matrix product with its bias and activation only at rank 2."""
    y = function(tf.reshape(x, (-1, x.shape[-1])))
    return tf.reshape(y, (-1, *x.shape[1:-1], y.shape[-1]))


def _apply_activation(activation: Callable[[tf.Tensor], tf.Tensor], x: tf.Tensor) -> tf.Tensor:
    if activation is keras.activations.gelu:
        # `tf.nn.gelu` uses erfc, which is slow. TensorFlow fuses only this exact expression.
        return 0.5 * x * (tf.math.erf(x * math.sqrt(0.5)) + 1)
    return activation(x)
