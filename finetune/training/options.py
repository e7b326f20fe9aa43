"""The objects that a Python caller can pass to `finetune.train`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import keras
    import tensorflow as tf


@dataclass(frozen=True)
class KerasOptions:
    """They cannot be stored with a run, so only the same Python call can resume it."""

    callbacks: Sequence[keras.callbacks.Callback] = ()
    loss: keras.Loss | str | Callable[..., tf.Tensor] | None = None
    optimizer: Callable[[], keras.Optimizer] | None = None
    strategy: tf.distribute.Strategy | None = None
    metrics: Sequence[keras.Metric | str | Callable[..., tf.Tensor]] = ()

    def list_explicit(self) -> list[str]:
        """Return the names of the options that the caller set and that affect training."""
        has_active_callbacks = not all(map(_is_logger, self.callbacks or ()))
        values = vars(self) | {"callbacks": has_active_callbacks, "metrics": ()}
        return [name for name, value in values.items() if value]


def _is_logger(callback: keras.callbacks.Callback) -> bool:
    """Return whether `callback` only observes epochs, so that it needs no fine-tuning."""
    from keras import callbacks

    if type(callback) is callbacks.LambdaCallback:  # its functions do not receive the model
        return not any("batch" in name for name in vars(callback))
    return isinstance(
        callback,
        callbacks.History
        | callbacks.CSVLogger
        | callbacks.TensorBoard
        | callbacks.ProgbarLogger
        | callbacks.RemoteMonitor
        | callbacks.TerminateOnNaN,
    )
