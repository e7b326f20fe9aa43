"""The code path of a GPU, run on logical CPU devices."""

from dataclasses import replace

import keras
import numpy as np
import pytest

from finetune import FinetuneError
from finetune.training import fine_tuning
from finetune.training.execution import STEPS_PER_EXECUTION, Execution, choose_execution
from finetune.training.user_callbacks import has_batch_hooks
from tests.helpers import read_saved_weights

# An epoch has 10 steps, which are not a multiple of STEPS_PER_EXECUTION.
SETTINGS = ["recipe=full", "train.optimizer=sgd", "train.batch_size=6", "train.epochs=2"]
LONG_STAGE = Execution(True, True, STEPS_PER_EXECUTION)


@pytest.fixture
def simulate_gpu(monkeypatch):
    def patch_execution(step_count=1):
        def choose_gpu_execution(_, __, **options):
            return choose_execution(True, step_count, **options)

        monkeypatch.setattr(fine_tuning, "choose_execution", choose_gpu_execution)

    return patch_execution


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, LONG_STAGE),
        ({"has_gpu": False}, Execution(False, False, 1)),
        ({"step_count": 100}, replace(LONG_STAGE, uses_xla=False)),
        ({"is_macos": True}, replace(LONG_STAGE, uses_xla=False)),
        ({"has_strategy": True}, replace(LONG_STAGE, uses_xla=False)),
        ({"has_custom_functions": True}, replace(LONG_STAGE, uses_xla=False)),
        ({"observes_steps": True}, replace(LONG_STAGE, steps_per_execution=1)),
    ],
)
def test_xla_and_multiple_steps_are_chosen_only_where_they_are_safe(options, expected):
    assert choose_execution(**{"has_gpu": True, "step_count": 10**5} | options) == expected


def test_only_callbacks_with_batch_methods_need_every_step():
    callbacks = keras.callbacks
    assert has_batch_hooks(callbacks.TerminateOnNaN())
    assert has_batch_hooks(callbacks.LambdaCallback(on_train_batch_begin=print))
    assert not has_batch_hooks(callbacks.LambdaCallback(on_epoch_end=print))
    assert not has_batch_hooks(callbacks.EarlyStopping())


@pytest.mark.parametrize("settings", [["augment.cutmix=1", "train.accumulate=2"], ["devices=2"]])
def test_the_gpu_path_trains_as_the_cpu_path_does(train_tiny_model, simulate_gpu, settings):
    # OpenCV rounds resized and color-jittered pixels, so only flips give the same inputs.
    flips = ["augment.crop=shift", "augment.brightness=0", "augment.contrast=0"]
    settings = [*SETTINGS, *settings, *flips, "train.lr=0.005"]
    expected = train_tiny_model(*settings)
    simulate_gpu(step_count=10**5)
    actual = train_tiny_model(*settings)
    assert actual.metrics["kept"]["stage"] == "head"
    for name, tolerance in (("learning_rate", 0), ("loss", 1e-5)):
        rows = ([row[name] for row in run.metrics["history"][1:3]] for run in (actual, expected))
        np.testing.assert_allclose(*rows, atol=tolerance)
    weights = (read_saved_weights(run.path) for run in (actual, expected))
    np.testing.assert_allclose(*weights, atol=1e-4)
    assert actual.metrics["timings"]["images_per_second"]["full"] > 0


def test_an_epoch_callback_overrides_the_schedule_on_the_device(train_tiny_model, simulate_gpu):
    class SetLearningRate(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            iterations.append((int(self.model.optimizer.iterations), self.params["steps"]))
            if epoch == 1:
                self.model.optimizer.learning_rate = 2**-12

    iterations = []
    simulate_gpu()
    run = train_tiny_model(*SETTINGS, callbacks=[SetLearningRate()])
    first, second = (row["learning_rate"] for row in run.metrics["history"][-2:])
    assert first != second == 2**-12
    assert iterations == [(0, 10), (10, 10)]


def test_a_batch_callback_receives_every_step_on_the_gpu_path(train_tiny_model, simulate_gpu):
    losses = {}
    callback = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: losses.update({batch: logs["loss"]})
    )
    simulate_gpu()
    run = train_tiny_model(*SETTINGS, callbacks=[callback])
    assert list(losses) == list(range(10))
    assert losses[9] == run.metrics["history"][-1]["loss"]


def test_a_non_finite_loss_stops_the_gpu_path(train_tiny_model, simulate_gpu):
    simulate_gpu()
    with pytest.raises(FinetuneError, match="the loss became"):
        train_tiny_model(*SETTINGS, "train.lr=1e6", "train.head_lr_scale=1e35")
