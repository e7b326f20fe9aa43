"""Every use of Keras's private API. pyproject.toml bounds Keras to the tested version."""

from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from finetune.errors import FinetuneError


def get_functional_model(model: keras.Model) -> keras.Model:
    functional = getattr(model, "_functional", None) or model
    if not hasattr(functional, "_nodes_by_depth"):
        raise FinetuneError(
            f'the layer "{model.name}" is a subclassed model, so its graph is not accessible.\n'
            "Build it with the functional API or as a Sequential with an Input."
        )
    return functional


def iterate_nodes(model: keras.Model) -> Iterator[Any]:
    """Yield the layer calls of a functional model in topological order."""
    for _, level in sorted(model._nodes_by_depth.items(), reverse=True):
        yield from (node for node in level if not node.is_input)


def get_sublayers(layer: keras.Layer) -> list[keras.Layer]:
    return layer._flatten_layers()


def set_initial_value(variable: keras.Variable, value: Callable[[], Any]) -> None:
    """Set the initializer of an unallocated variable. `assign` would first fill it with zeros."""
    variable._initializer = lambda *_, **__: value()


def get_variable_key(optimizer: keras.Optimizer, variable: Any) -> Any:
    """Return a key that a variable shares with its replicas."""
    return optimizer._var_key(variable)


def get_adam_moments(optimizer: keras.optimizers.Adam, variable: Any) -> tuple[Any, Any]:
    index = optimizer._get_variable_index(variable)
    return optimizer._momentums[index], optimizer._velocities[index]


class DistributedModel(keras.Model):
    """A built model whose training step can be wrapped, and that supports multi-worker `fit`."""

    output_width: int

    def compile_train_step(self) -> Callable[[list[Any]], Any]:
        return self._make_function(self.train_step)

    # MultiWorkerMirroredStrategy fails in two places in Keras's fit: its symbolic build, of which
    # a built model needs only the metrics, and its reduction of scalar logs.

    def _maybe_symbolic_build(self, *_: Any, **__: Any) -> None:
        # Variables that are created inside the step would cause a second trace.
        example = tf.zeros((1, self.output_width))
        with self.distribute_strategy.scope():
            if self._compile_metrics:
                self._compile_metrics.build(example, example)

    def train_step(self, data: Any) -> dict[str, tf.Tensor]:
        logs = super().train_step(data)
        if isinstance(self.distribute_strategy, tf.distribute.MultiWorkerMirroredStrategy):
            return {name: value[None] for name, value in logs.items()}
        return logs
