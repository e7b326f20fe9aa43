"""Converts label matrices and logits to the arguments that a user's loss or metric expects."""

import inspect
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property, partial
from typing import Any

import keras
import tensorflow as tf

from finetune.errors import FinetuneError
from finetune.tasks import Task


class Activation(Enum):
    SOFTMAX = auto()
    SIGMOID = auto()
    LINEAR = auto()


@dataclass(frozen=True)
class Convention:
    """The form of the `y_true` and `y_pred` of a loss or metric."""

    from_logits: bool = False
    is_sparse: bool = False  # `y_true` holds class indices
    is_binary: bool = False  # each column is a separate decision; two classes are one column


@dataclass(frozen=True)
class OutputSpace:
    """A task's labels and outputs, as tensors of shape (n, k)."""

    task: Task

    @cached_property
    def activation(self) -> Activation:
        """The activation that the task's default loss implies."""
        return {
            keras.losses.CategoricalCrossentropy: Activation.SOFTMAX,
            keras.losses.BinaryCrossentropy: Activation.SIGMOID,
        }.get(type(self.task.create_loss(0)), Activation.LINEAR)

    @property
    def _units(self) -> tuple[float, float]:
        """The scale and the offset from standardized values to the units of the labels."""
        return getattr(self.task, "deviation", 1.0), getattr(self.task, "mean", 0.0)

    def convert(self, convention: Convention, targets: Any, logits: Any) -> tuple[Any, Any]:
        """Return `y_true` and `y_pred`. The caller makes the `y_true` matrix sparse."""
        if self.activation is Activation.LINEAR:
            scale, offset = self._units
            return targets * scale + offset, logits * scale + offset
        is_softmax = self.activation is Activation.SOFTMAX
        if convention.is_binary and is_softmax and len(self.task.classes) == 2:
            targets, logits = targets[:, 1:], logits[:, 1:] - logits[:, :1]
        if convention.from_logits:
            return targets, logits
        # Keras's activations keep their logits, from which its cross-entropies are exact.
        if is_softmax and not convention.is_binary:
            return targets, keras.activations.softmax(logits)
        return targets, keras.activations.sigmoid(logits)

    def invert(self, labels: Any, outputs: Any) -> tuple[tf.Tensor, tf.Tensor]:
        """Return the label matrix and the logits of labels and outputs in the user's form."""
        labels, outputs = tf.cast(labels, tf.float32), tf.cast(outputs, tf.float32)
        labels = labels[:, None] if labels.shape.rank == 1 else labels
        if self.activation is Activation.LINEAR:
            scale, offset = self._units
            return (labels - offset) / scale, (outputs - offset) / scale
        logits = tf.math.log(tf.maximum(outputs, 1e-12))
        if self.activation is Activation.SIGMOID:
            return labels, logits - tf.math.log(tf.maximum(1 - outputs, 1e-12))
        if labels.shape[1] == 1:
            labels = tf.one_hot(tf.cast(labels[:, 0], tf.int32), len(self.task.classes))
        return labels, logits

    def create_example(self) -> tuple[tf.Tensor, tf.Tensor]:
        """Return a label matrix, and wrong logits that are outside the range of probabilities."""
        width = len(self.task.classes)
        if self.activation is Activation.LINEAR:
            return tf.tile([[0.5], [1.5]], [2, width]), tf.zeros((4, width))
        targets = tf.one_hot([0, 1, 0, 1], width)
        return targets, 1.5 - 2 * targets

    def check_family(self, parameter: str, name: str, identifier: Any) -> None:
        """Reject a built-in loss or metric that is defined only for another kind of label."""
        family = get_builtin_name(identifier)
        for activations, keywords in _FAMILIES:
            if self.activation not in activations and any(word in family for word in keywords):
                raise FinetuneError(
                    f"{parameter}={name} does not suit task={self.task.name}, which has "
                    f"{self.task.describe()}.\nUse {_EXAMPLES[self.activation][parameter]}, for "
                    "example, or set task= if the labels are of another kind."
                )


CONFUSION_KEYWORDS = ("binary", "auc", "precision", "recall", "positives", "negatives", "specific")
# The activations that a built-in loss or metric suits, by the keywords in its name.
_FAMILIES: list[tuple[set[Activation], tuple[str, ...]]] = [
    (set(), ("ctc", "circle")),
    ({Activation.SOFTMAX}, ("categorical", "kldivergence", "onehot", "meaniou")),
    (
        {Activation.SOFTMAX, Activation.SIGMOID},
        (*CONFUSION_KEYWORDS, "accuracy", "hinge", "dice", "tversky", "cosine", "fbeta", "iou"),
    ),
    ({Activation.LINEAR}, ("percentage",)),  # it divides by `y_true`
]
_EXAMPLES = {
    Activation.SOFTMAX: {"loss": '"categorical_crossentropy"', "metrics": '["accuracy"]'},
    Activation.SIGMOID: {"loss": '"binary_crossentropy"', "metrics": '["binary_accuracy"]'},
    Activation.LINEAR: {"loss": '"huber"', "metrics": '["mae"]'},
}


def get_builtin_name(identifier: Any) -> str:
    """Return the names of the Keras function or classes behind `identifier`, in lowercase.

    Underscores are removed, so that a function and its class match the same keywords. The result
    is empty for a custom function and for a direct subclass of a base class.
    """
    while isinstance(identifier, partial):
        identifier = identifier.func
    sources = [identifier] if inspect.isfunction(identifier) else type(identifier).__mro__
    names = [source.__name__ for source in sources if source.__module__.startswith("keras.")]
    return " ".join(name for name in names if name not in _BASE_CLASSES).replace("_", "").lower()


_BASE_CLASSES = {"KerasSaveable", "Loss", "LossFunctionWrapper", "Metric", "MeanMetricWrapper"}


def get_setting(identifier: Any, name: str) -> Any:
    """Return a constructor argument of a loss or metric, or a keyword of a `partial`, or None."""
    if isinstance(identifier, partial):
        return identifier.keywords.get(name)
    if hasattr(identifier, name) or not get_builtin_name(identifier):
        return getattr(identifier, name, None)
    return identifier.get_config().get(name) if hasattr(identifier, "get_config") else None


def get_name(identifier: Any) -> str:
    identifier = identifier.func if isinstance(identifier, partial) else identifier
    name = getattr(identifier, "name", None) or getattr(identifier, "__name__", None)
    return str(name or type(identifier).__name__).strip("<>")


def summarize_error(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition('\n')[0].rstrip('.')}"
