"""A user's Keras loss, adapted to the label matrix and the logits of the trainable model."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from finetune._internal.console import log
from finetune.errors import FinetuneError
from finetune.training import conventions
from finetune.training.conventions import Activation, Convention, OutputSpace


class AdaptedLoss(keras.Loss):
    """Calls `loss` in its convention. `gradient_scale` multiplies the gradient, not the value."""

    def __init__(self, loss: Any, space: OutputSpace, convention: Convention) -> None:
        super().__init__(conventions.get_name(loss))
        self.space, self.convention, self.gradient_scale = space, convention, 1.0
        self.loss = loss if isinstance(loss, keras.Loss) else _FunctionLoss(loss, self.name)

    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> tf.Tensor:
        if self.gradient_scale != 1:
            constant = tf.stop_gradient(y_pred)
            y_pred = constant + self.gradient_scale * (y_pred - constant)
        y_true, y_pred = self.space.convert(self.convention, y_true, y_pred)
        if not self.convention.is_sparse:
            return self.loss(y_true, y_pred, sample_weight)
        # Mixup and cutmix blend two classes, so the loss is the same blend of their losses.
        fractions, indices = tf.math.top_k(y_true, 2)

        def blend_losses(_: Any, y_pred: Any) -> tf.Tensor:
            labels = tf.cast(indices, tf.float32)
            return sum(fractions[:, n] * self.loss.call(labels[:, n], y_pred) for n in range(2))

        blended = _FunctionLoss(blend_losses, self.name, self.loss.reduction)
        return blended(y_true, y_pred, sample_weight)


class _FunctionLoss(keras.Loss):
    def __init__(self, function: Any, name: str, reduction: Any = "sum_over_batch_size") -> None:
        super().__init__(name, reduction)
        self.function = function

    def call(self, y_true: Any, y_pred: Any) -> tf.Tensor:
        return self.function(y_true, y_pred)


def adapt_loss(identifier: Any, space: OutputSpace) -> AdaptedLoss:
    """Return the loss that `identifier` names, or raise an error if it cannot train the task."""
    try:
        loss = keras.losses.get(identifier)
    except (TypeError, ValueError) as error:
        raise FinetuneError(
            f"loss={identifier!r} is not a Keras loss.\n"
            "Pass a keras.Loss, the name of one, or a function of y_true and y_pred."
        ) from error
    name, problems = conventions.get_name(loss), list[str]()
    space.check_family("loss", name, loss)
    for convention in _list_conventions(loss, space):
        adapted = AdaptedLoss(loss, space, convention)
        try:
            gradient_norm = _measure_gradient_norm(adapted, space)
        except Exception as error:  # the user's code can raise anything
            problems.append(conventions.summarize_error(error))
            continue
        if not 0 < gradient_norm < np.inf:
            problems.append(f"the norm of its gradient is {gradient_norm:g}")
            continue
        if problems:
            targets = "class indices" if convention.is_sparse else "the label matrix"
            outputs = "logits" if convention.from_logits else "probabilities"
            log.info(f"loss={name} receives {targets} and {outputs}, which it requires.")
        if space.activation is Activation.LINEAR:
            # The learning rates suit the default loss, whatever the units of the labels are.
            default_norm = _measure_gradient_norm(space.task.create_loss(0), space)
            adapted.gradient_scale = default_norm / gradient_norm
        return adapted
    raise FinetuneError(
        f"loss={name} cannot train task={space.task.name}: {problems[0]}.\n"
        "It must be a differentiable function of y_true and y_pred, both of shape "
        f"(batch, {len(space.task.classes)}), that returns one value for each image."
    )


def _list_conventions(loss: Any, space: OutputSpace) -> list[Convention]:
    """Return the conventions that `loss` may have, the documented one first."""
    family = conventions.get_builtin_name(loss)
    from_logits = conventions.get_setting(loss, "from_logits")
    if family:
        from_logits = bool(from_logits) or "hinge" in family
        return [Convention(from_logits, "sparse" in family, "binary" in family)]
    return [
        Convention(is_logits, is_sparse)
        for is_sparse in ([False, True] if space.activation is Activation.SOFTMAX else [False])
        for is_logits in ([True, False] if from_logits is None else [bool(from_logits)])
    ]


def _measure_gradient_norm(loss: keras.Loss, space: OutputSpace) -> float:
    """A loss that expects probabilities has no gradient, or a NaN one, on the example's logits."""
    targets, logits = space.create_example()
    with tf.GradientTape() as tape:
        tape.watch(logits)
        value = tf.reduce_mean(loss(targets, logits, tf.ones(len(targets))))
    gradient = tape.gradient(value, logits, unconnected_gradients="zero")
    return float(np.linalg.norm(gradient.numpy().astype(float))) if np.isfinite(value) else np.nan
