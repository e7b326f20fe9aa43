"""Keras's optimizers, with a separate learning rate for the head and gradient centralization."""

import math
from typing import Any

import keras
import tensorflow as tf

from finetune._internal.keras_private import get_adam_moments, get_variable_key
from finetune.config.schema import Stage

_MUON_MOMENTUM = 0.9
_MUON_MIN_WIDTH = 16  # Adam updates vectors, depthwise kernels and narrow output layers


class _FusedAdam(keras.optimizers.Adam):
    """One pass over each variable, where the update of Keras's Adam makes about ten."""

    def update_step(self, gradient: tf.Tensor, variable: tf.Variable, learning_rate: Any) -> None:
        first, second = get_adam_moments(self, variable)
        step = tf.cast(self.iterations + 1, tf.float32)
        tf.raw_ops.ResourceApplyAdam(
            var=variable.handle,
            m=first.value.handle,
            v=second.value.handle,
            beta1_power=self.beta_1**step,
            beta2_power=self.beta_2**step,
            lr=learning_rate,
            beta1=self.beta_1,
            beta2=self.beta_2,
            epsilon=self.epsilon,
            grad=gradient,
        )


class _Muon(_FusedAdam):
    """Muon (Jordan et al., 2024): a kernel's update is its orthogonalized Nesterov momentum.

    Every direction of the update then has the same length, which suits strongly correlated inputs
    such as frozen features. Keras's Muon leaves convolutions to Adam; this one flattens them.
    """

    def update_step(self, gradient: tf.Tensor, variable: tf.Variable, learning_rate: Any) -> None:
        shape = math.prod(variable.shape[:-1]), math.prod(variable.shape[-1:])
        if min(shape) < _MUON_MIN_WIDTH:
            super().update_step(gradient, variable, learning_rate)
            return
        momentum, _ = get_adam_moments(self, variable)
        self.assign(momentum, velocity := _MUON_MOMENTUM * momentum + gradient)
        update = orthogonalize_matrix(tf.reshape(gradient + _MUON_MOMENTUM * velocity, shape))
        scale = 0.2 * math.sqrt(max(shape))  # gives Adam's root mean square (Liu et al., 2025)
        self.assign_sub(variable, tf.reshape(update, variable.shape) * (scale * learning_rate))


def orthogonalize_matrix(x: tf.Tensor) -> tf.Tensor:
    """Return about U V^T for x = U S V^T, by a quintic Newton-Schulz iteration on S."""
    if x.shape[0] < x.shape[1]:
        return tf.transpose(orthogonalize_matrix(tf.transpose(x)))
    x /= tf.norm(x) + 1e-9
    for _ in range(4):
        gram = tf.matmul(x, x, transpose_a=True)
        x @= 3.4445 * tf.eye(x.shape[1]) - 4.775 * gram + 2.0315 * gram @ gram
    return x


class SharedLossScale(keras.optimizers.LossScaleOptimizer):
    """Keras checks only the first replica for overflow, so any replica's is propagated to all."""

    def apply(self, grads: Any, trainable_variables: Any = None) -> None:
        overflow = tf.where(self.check_finite(grads), 0.0, float("nan"))
        overflow = tf.distribute.get_replica_context().all_reduce("SUM", overflow)
        super().apply([*grads[:-1], grads[-1] + overflow], trainable_variables)


def _center_gradient(gradient: tf.Tensor) -> tf.Tensor:
    """Gradient centralization (Yong et al., 2020): subtract the mean of each filter's gradient.

    Inputs after a ReLU are all positive, so a plain step mostly shifts a filter's output. A frozen
    BatchNorm does not remove that shift, which would force a much lower learning rate.
    """
    if gradient.shape.rank < 2 or gradient.shape[-1] == 1:
        return gradient
    rows = tf.reshape(gradient, (-1, gradient.shape[-1]))
    return tf.reshape(tf.nn.bias_add(rows, -tf.reduce_mean(rows, 0)), gradient.shape)


def create_optimizer(stage: Stage, head: keras.Layer, variables: list[Any]) -> keras.Optimizer:
    base: Any = {"adam": _FusedAdam, "muon": _Muon}.get(stage.optimizer)
    if base:
        # Stages last a few hundred steps, so Adam's moving averages must decay faster than usual.
        options: dict[str, Any] = {"beta_1": 0.8, "beta_2": 0.99}
    else:
        base = type(keras.optimizers.get(stage.optimizer))
        options = {"momentum": 0.9} if stage.optimizer == "sgd" else {}

    class FineTuningOptimizer(base):
        def update_step(self, gradient: Any, variable: tf.Variable, learning_rate: Any) -> None:
            head_keys = [get_variable_key(self, weight) for weight in head.weights]
            is_head = get_variable_key(self, variable) in head_keys
            rate = tf.cast(learning_rate, tf.float32) * (stage.head_lr_scale if is_head else 1)
            super().update_step(gradient if is_head else _center_gradient(gradient), variable, rate)

    optimizer = FineTuningOptimizer(
        learning_rate=stage.lr,
        weight_decay=stage.weight_decay or None,
        gradient_accumulation_steps=stage.accumulate if stage.accumulate > 1 else None,
        name=stage.optimizer,
        **options,
    )
    optimizer.exclude_from_weight_decay([v for v in variables if len(v.shape) < 2])
    return optimizer
