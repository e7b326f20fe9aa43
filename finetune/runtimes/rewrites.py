"""The rewrites that every runtime applies: BatchNorm folding, and attention as matrix products."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf
from keras import layers

from finetune.backbones.graph import Call, Graph

type Affine = tuple[tf.Tensor, tf.Tensor]  # a kernel and a bias, or a scale and a shift
PER_CHANNEL_EQUATIONS = ("abc,c->abc", "abcd,d->abcd")


def is_linear(call: Call) -> bool:
    if type(op := call.op) in (layers.Conv2D, layers.DepthwiseConv2D):
        return op.dilation_rate == (1, 1) and op.data_format == "channels_last"
    return type(op) is layers.Dense


def is_per_channel(op: Any) -> bool:
    is_einsum = type(op) is layers.EinsumDense and op.activation is keras.activations.linear
    return is_einsum and op.equation in PER_CHANNEL_EQUATIONS


def is_scaling(call: Call) -> bool:
    """Return whether the call is a BatchNorm or a LayerScale over the last axis."""
    op, rank = call.op, len(call.outputs[0].shape)
    if is_per_channel(op):
        return op.bias is None
    return type(op) is layers.BatchNormalization and op.axis in (-1, rank) and not call.kwargs


def is_standard_layer_norm(call: Call) -> bool:
    op, rank = call.op, len(call.outputs[0].shape)
    is_affine = type(op) is layers.LayerNormalization and op.scale and op.center
    return is_affine and not op.rms_scaling and list(op.axis) in ([-1], [rank])


def is_self_attention(call: Call) -> bool:
    """Return whether the call is unmasked self-attention, with four projections and biases."""
    is_attention = type(call.op) is layers.MultiHeadAttention and len(call.weights) == 8
    has_one_input = len(call.args) == len(call.inputs) > 1 and len({*call.inputs}) == 1
    return is_attention and has_one_input and not call.kwargs and len(call.inputs[0].shape) == 2


def find_foldable_scalings(graph: Graph) -> dict[Call, Call]:
    """Map each linear call to the scaling that is its only consumer."""
    consumer_counts = Counter(value for call in graph.calls for value in call.inputs)
    scalings = {call.inputs[0]: call for call in graph.calls if is_scaling(call)}
    return {
        call: scalings[output]
        for call in filter(is_linear, graph.calls)
        if (output := call.outputs[0]) in scalings
        and consumer_counts[output] == 1
        and call.op.activation is keras.activations.linear
    }


def get_gamma_and_beta(op: layers.BatchNormalization) -> Affine:
    gamma = op.gamma if op.scale else tf.ones(op.moving_mean.shape)
    beta = op.beta if op.center else tf.zeros(op.moving_mean.shape)
    return tf.convert_to_tensor(gamma), tf.convert_to_tensor(beta)


def compute_scale_and_shift(op: keras.Layer) -> Affine:
    """For BatchNorm, scale = gamma / sqrt(variance + epsilon) and shift = beta - scale * mean."""
    if isinstance(op, layers.EinsumDense):
        return tf.convert_to_tensor(op.kernel), tf.zeros(op.kernel.shape)
    gamma, beta = get_gamma_and_beta(op)
    scale = gamma * tf.math.rsqrt(tf.convert_to_tensor(op.moving_variance) + op.epsilon)
    return scale, beta - scale * tf.convert_to_tensor(op.moving_mean)


def fold_weights(call: Call, scaling: Call | None) -> Affine:
    """Return kernel * scale and bias * scale + shift, for a linear call and its scaling."""
    op, width = call.op, call.outputs[0].shape[-1]
    kernel = tf.convert_to_tensor(op.kernel)
    bias = tf.convert_to_tensor(op.bias) if op.use_bias else tf.zeros(width)
    if not scaling:
        return kernel, bias
    scale, shift = compute_scale_and_shift(scaling.op)
    return tf.reshape(tf.reshape(kernel, (-1, width)) * scale, kernel.shape), bias * scale + shift


def compute_attention(op: Any, x: Any, ops: Any, project: Callable[..., Any]) -> Any:
    """Return concat(softmax(Q K^T / sqrt(key_dim)) V) W_o, for x of shape (n, tokens, width).

    Args:
        op: A MultiHeadAttention layer.
        ops: Has `reshape`, `transpose`, `matmul` and `softmax`, with TensorFlow's signatures.
        project: `project(x, layer, get_weights)` returns x @ kernel + bias.
    """
    token_count = x.shape[-2]

    def apply_dense(dense: layers.EinsumDense, x: Any, factor: float = 1) -> Any:
        def get_weights() -> Affine:
            kernel = tf.reshape(dense.kernel, (x.shape[-1], -1))
            return kernel * factor, tf.reshape(dense.bias, [-1]) * factor

        return project(x, dense, get_weights)

    def split_heads(x: Any) -> Any:
        shape = (-1, token_count, op.num_heads, x.shape[-1] // op.num_heads)
        return ops.transpose(ops.reshape(x, shape), (0, 2, 1, 3))

    query = split_heads(apply_dense(op.query_dense, x, op.key_dim**-0.5))
    key, value = (split_heads(apply_dense(dense, x)) for dense in (op.key_dense, op.value_dense))
    y = ops.matmul(ops.softmax(ops.matmul(query, key, transpose_b=True)), value)
    y = ops.reshape(ops.transpose(y, (0, 2, 1, 3)), (-1, token_count, op.num_heads * op.value_dim))
    return apply_dense(op.output_dense, y)
