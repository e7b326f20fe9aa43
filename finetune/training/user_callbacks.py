"""Runs a user's Keras callbacks against a built-in Keras model that takes images."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any, cast

import keras
import numpy as np
import xxhash

from finetune.artifacts.network import Branch, Network
from finetune.data.images.geometry import Geometry
from finetune.heads.base import TaskHead
from finetune.training.callbacks import Logs
from finetune.training.objective import KerasObjective

_BATCH_HOOKS = ("on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end")


def has_batch_hooks(callback: keras.callbacks.Callback) -> bool:
    """Return whether `callback` overrides a method that `fit` calls for each training step."""
    return any(
        getattr(getattr(callback, name), "__func__", None)
        is not getattr(keras.callbacks.Callback, name)
        for name in _BATCH_HOOKS
    )


def build_callback_model(
    branch: Branch, head: keras.layers.Dense, objective: KerasObjective, geometry: Geometry
) -> keras.Model:
    """Return the layers of `model.keras`, sharing the variables that are being trained."""
    shared_head = cast(TaskHead, SimpleNamespace(build_layers=head))
    return Network(objective.space.task, (branch,), shared_head).build_model(geometry)


def compile_callback_model(
    model: keras.Model, trainable_model: keras.Model, objective: KerasObjective
) -> None:
    """Give `model` the optimizer, loss and metrics of training, for labels in the user's form."""
    space, metrics = objective.space, objective.create_metrics() or None
    model.compile(
        trainable_model.optimizer, trainable_model.loss, metrics=metrics, jit_compile=False
    )
    model.compute_metrics(None, *space.create_example())  # callbacks look up the built metrics
    compute_loss, compute_metrics = model.compute_loss, model.compute_metrics
    model.compute_loss = lambda x, y, y_pred, *args, **kwargs: compute_loss(
        x, *space.invert(y, y_pred), *args, **kwargs
    )
    model.compute_metrics = lambda x, y, y_pred, *args, **kwargs: compute_metrics(
        x, *space.invert(y, y_pred), *args, **kwargs
    )
    # The optimizer and the adapters are classes of this package, which Keras alone cannot load.
    model.get_compile_config = dict


class UserCallbacks(keras.callbacks.Callback):
    """Forwards the events of `fit` to `callbacks`, whose `model` is `image_model`.

    `is_continued` means that an earlier stage or process has already logged epochs of this run.
    """

    def __init__(
        self,
        callbacks: Sequence[keras.callbacks.Callback],
        image_model: keras.Model,
        is_continued: bool,
        steps_per_epoch: int,
    ) -> None:
        super().__init__()
        self._steps_per_epoch = steps_per_epoch
        self._image_model, self._is_continued = image_model, is_continued
        self._list = keras.callbacks.CallbackList(callbacks, add_history=True, model=image_model)
        self._logs: Logs = {}
        self._validated_weights: list[tuple[int, bytes]] = []  # each epoch's number and hash

    def set_params(self, params: dict[str, Any]) -> None:
        # A ProgbarLogger prints nothing unless it is verbose.
        self._list.set_params(params | {"verbose": 1, "steps": self._steps_per_epoch})

    def on_train_begin(self, logs: Logs | None = None) -> None:
        with ExitStack() as stack:
            for callback in self._list.callbacks:
                if self._is_continued and isinstance(callback, keras.callbacks.CSVLogger):
                    stack.callback(setattr, callback, "append", callback.append)
                    callback.append = True
            self._list.on_train_begin(logs)

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        self._list.on_epoch_begin(epoch, logs)

    def on_train_batch_begin(self, batch: int, logs: Logs | None = None) -> None:
        self._list.on_train_batch_begin(batch, logs)

    def on_train_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        self._list.on_train_batch_end(batch, logs)
        self.model.stop_training = bool(self._image_model.stop_training)

    @contextmanager
    def wrap_validation(self, epoch: int, logs: Logs) -> Iterator[None]:
        """Send the test events around a block that adds the validation metrics to `logs`."""
        self._list.on_test_begin()
        yield
        self._validated_weights.append((epoch + 1, self._hash_weights()))
        self._list.on_test_end({k[4:]: v for k, v in logs.items() if k.startswith("val_")})

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        self._logs = logs or {}
        self._list.on_epoch_end(epoch, logs)
        self.model.stop_training = bool(self._image_model.stop_training)

    def on_train_end(self, logs: Logs | None = None) -> None:
        self._list.on_train_end(self._logs)

    def has_selected_weights(self) -> bool:
        """Return whether a callback chose the weights with which `fit` ended."""
        if not self._validated_weights:
            return False
        return self._hash_weights() != self._validated_weights[-1][1] or any(
            isinstance(callback, keras.callbacks.EarlyStopping) and callback.best_weights
            for callback in self._list.callbacks
        )

    def find_current_epoch(self) -> int | None:
        """Return the number of the epoch that was validated with the current weights, if any."""
        epochs = {digest: epoch for epoch, digest in self._validated_weights}
        return epochs.get(self._hash_weights())

    def _hash_weights(self) -> bytes:
        hasher = xxhash.xxh3_128()
        for weight in self._image_model.weights:
            hasher.update(np.ascontiguousarray(weight.numpy()).data)
        return hasher.digest()


def report_single_epoch(
    callbacks: Sequence[keras.callbacks.Callback], model: keras.Model, logs: Logs
) -> None:
    """Report the validation metrics of a linear probe as one epoch without training steps."""
    model.optimizer = None
    listeners = keras.callbacks.CallbackList(callbacks, model=model, verbose=1, epochs=1, steps=1)
    listeners.on_train_begin()
    listeners.on_epoch_begin(0)
    listeners.on_epoch_end(0, logs)
    listeners.on_train_end(logs)
