"""A user's Keras metrics, adapted to the label matrix and the logits of the trainable model."""

from typing import Any

import keras
import tensorflow as tf

from finetune.errors import FinetuneError
from finetune.training import conventions
from finetune.training.conventions import Activation, Convention, OutputSpace


class AdaptedMetric(keras.Metric):
    """Updates `metric` in its convention. A mixed image counts as its dominant label."""

    def __init__(
        self, metric: keras.Metric, name: str, space: OutputSpace, convention: Convention
    ) -> None:
        super().__init__(name=name)
        self.metric, self.space, self.convention = metric, space, convention

    def __getattr__(self, name: str) -> Any:
        """Callbacks without a `mode` read from the metric whether it should rise or fall."""
        if "metric" not in vars(self):
            raise AttributeError(name)
        return getattr(self.metric, name)

    def update_state(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:
        if self.space.activation is Activation.SOFTMAX:
            y_true = tf.one_hot(tf.argmax(y_true, 1), y_pred.shape[1])
        elif self.space.activation is Activation.SIGMOID:
            y_true = tf.round(y_true)
        logits = y_pred
        y_true, y_pred = self.space.convert(self.convention, y_true, logits)
        if self.space.activation is Activation.LINEAR:
            y_pred = self.space.task.build_activation(logits)  # unlike a loss, with its bounds
        if self.convention.is_sparse:
            y_true = tf.cast(tf.argmax(y_true, 1), tf.float32)
        if getattr(self.metric, "sparse_y_pred", False) and not self.convention.is_binary:
            y_pred = tf.argmax(y_pred, 1)
        self.metric.update_state(y_true, y_pred, sample_weight=sample_weight)

    def result(self) -> Any:
        return self.metric.result()

    def reset_state(self) -> None:
        self.metric.reset_state()


def adapt_metrics(identifiers: Any, space: OutputSpace, copy: bool = False) -> list[AdaptedMetric]:
    """Return built metrics with unique names. With `copy`, their variables are in this scope."""
    metrics: dict[str, AdaptedMetric] = {}
    for identifier in keras.tree.flatten(identifiers or []):
        source = _resolve_metric(identifier, space)
        name = identifier if isinstance(identifier, str) else conventions.get_name(source)
        space.check_family("metrics", name, source)
        if not isinstance(metric := source, keras.Metric):
            metric = keras.metrics.MeanMetricWrapper(source, name)
        elif copy:
            metric = type(source).from_config(source.get_config())
        candidates = (name, *(f"{name}_{n}" for n in range(1, len(metrics) + 2)))
        name = next(n for n in candidates if n not in ("loss", *metrics))
        metrics[name] = _build_metric(metric, name, space, _list_conventions(source, space))
    return [*metrics.values()]


def _resolve_metric(identifier: Any, space: OutputSpace) -> Any:
    # Keras's `Accuracy` tests probabilities for equality with the labels, which is never meant.
    if identifier in ("accuracy", "acc") or type(identifier) is keras.metrics.Accuracy:
        name = getattr(identifier, "name", identifier)
        if space.activation is Activation.SOFTMAX:
            return keras.metrics.CategoricalAccuracy(name)
        return keras.metrics.BinaryAccuracy(name)
    try:
        return keras.metrics.get(identifier)
    except (TypeError, ValueError) as error:
        raise FinetuneError(
            f"metrics has {identifier!r}, which is not a Keras metric.\n"
            "Pass keras.Metric objects, their names, or functions of y_true and y_pred."
        ) from error


def _list_conventions(metric: Any, space: OutputSpace) -> list[Convention]:
    """Return the conventions that `metric` may have, the documented one first."""
    family = conventions.get_builtin_name(metric)
    from_logits = bool(conventions.get_setting(metric, "from_logits")) or "hinge" in family
    if space.activation is not Activation.SOFTMAX:
        return [Convention(from_logits, is_binary=True)]
    is_per_class = conventions.get_setting(metric, "class_id") is not None or any(
        conventions.get_setting(metric, name) for name in ("top_k", "multi_label")
    )
    is_binary = any(word in family for word in conventions.CONFUSION_KEYWORDS)
    if is_binary and not is_per_class and len(space.task.classes) == 2:
        return [Convention(from_logits, is_binary=True)]
    if "sparse" in family or conventions.get_setting(metric, "sparse_y_true"):
        return [Convention(from_logits, is_sparse=True)]
    return [Convention(from_logits), Convention(from_logits, is_sparse=True)]


def _build_metric(
    metric: keras.Metric, name: str, space: OutputSpace, candidates: list[Convention]
) -> AdaptedMetric:
    """Use the first convention that works. The trial also creates any lazy variables."""
    errors = []
    for convention in candidates:
        adapted = AdaptedMetric(metric, name, space, convention)
        try:
            tf.distribute.get_strategy().run(adapted.update_state, space.create_example())
        except Exception as error:  # the user's code can raise anything
            errors.append(error)
        else:
            adapted.reset_state()
            return adapted
    raise FinetuneError(
        f"metrics has {name}, which fails on task={space.task.name}: "
        f"{conventions.summarize_error(errors[0])}.\nIt must accept y_true and y_pred, both of "
        f"shape (batch, {len(space.task.classes)})."
    ) from errors[0]
