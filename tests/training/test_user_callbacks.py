import csv
import json
import zipfile
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import callbacks

from finetune.training.options import KerasOptions
from tests.helpers import CLASS_COLORS, create_image

IMAGES = np.stack([create_image([9, n], color) for n, color in enumerate(CLASS_COLORS.values())])


def read_csv(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def test_builtin_callbacks_save_stop_and_schedule_as_under_fit(train_tiny_model):
    class RecordOutputs(callbacks.Callback):
        def on_epoch_end(self, epoch, logs):
            outputs.append(self.model.predict_on_batch(IMAGES))
            logs["score"] = [1, 3, 2, 1, 0][epoch]

        def on_train_end(self, logs):
            evaluation.update(
                self.model.evaluate(IMAGES, np.arange(3), return_dict=True, verbose=0)
            )

    outputs, evaluation, history = [], {}, callbacks.History()
    best_score = {"monitor": "score", "mode": "max"}
    run = train_tiny_model(
        "train.epochs=5",
        "augment.mixup=0.4",
        "data.class_weights=balanced",
        loss="sparse_categorical_crossentropy",
        metrics=[keras.metrics.AUC(name="auc"), keras.metrics.F1Score("macro")],
        callbacks=[
            RecordOutputs(),
            callbacks.ModelCheckpoint("best.keras", save_best_only=True, **best_score),
            callbacks.ModelCheckpoint("{epoch}.weights.h5", "val_auc", save_weights_only=True),
            callbacks.EarlyStopping(patience=2, restore_best_weights=True, **best_score),
            callbacks.ReduceLROnPlateau(factor=0.5, patience=1, **best_score),
            callbacks.CSVLogger("log.csv"),
            callbacks.TensorBoard("board"),
            history,
        ],
    )
    rows = run.metrics["history"][1:]
    assert [row["learning_rate"] / rows[0]["learning_rate"] for row in rows] == [1, 1, 1, 0.5]
    for name in ("loss", "val_loss", "auc", "val_auc", "val_f1_score"):
        assert history.history[name] == [row[name] for row in rows]
    assert [float(row["val_auc"]) for row in read_csv("log.csv")] == history.history["val_auc"]
    assert list(Path("board/validation").glob("events*"))
    assert evaluation["loss"] == pytest.approx(-np.log(outputs[-1].diagonal()).mean(), 1e-4)

    assert run.metrics["kept"] == {"stage": "tail", "epoch": 2, "chosen_by_validation": True}
    config = json.loads(zipfile.ZipFile("best.keras").read("config.json"))
    assert "finetune" not in json.dumps(config)
    checkpoint = keras.saving.load_model("best.keras")
    np.testing.assert_allclose(checkpoint(IMAGES), outputs[1], atol=1e-6)
    backbones = (model.get_layer("keras").get_weights() for model in (checkpoint, run.model))
    assert all(map(np.array_equal, *backbones, strict=True))
    run.model.load_weights("4.weights.h5")
    np.testing.assert_allclose(run.model(IMAGES), outputs[3], atol=1e-6)
    assert not np.allclose(outputs[1], outputs[3], atol=1e-5)


def test_a_custom_callback_controls_the_learning_rate_and_the_final_weights(train_tiny_model):
    class ControlTraining(callbacks.Callback):
        def on_epoch_end(self, epoch, logs):
            if epoch == 0:
                self.model.optimizer.learning_rate = 2**-12

        def on_train_end(self, logs):
            weights.extend(weight * 1.01 for weight in self.model.get_layer("keras").get_weights())
            self.model.get_layer("keras").set_weights(weights)

    weights = []
    run = train_tiny_model(
        "train.epochs=3", callbacks=[ControlTraining()], metrics=[keras.metrics.F1Score()]
    )
    assert (
        len(run.metrics["history"][1]["f1_score"])
        == len(run.metrics["history"][1]["val_f1_score"])
        == 3
    )
    assert [row["learning_rate"] for row in run.metrics["history"][2:4]] == [2**-12] * 2
    assert all(
        map(np.array_equal, run.model.get_layer("keras").get_weights(), weights, strict=True)
    )
    assert run.metrics["history"][-1]["val_accuracy"] == run.metrics["val"]["accuracy"]


def test_a_linear_probe_reports_one_epoch_to_logging_callbacks(train_tiny_model):
    history, loggers = (
        callbacks.History(),
        [callbacks.CSVLogger("log.csv"), callbacks.TensorBoard()],
    )
    run = train_tiny_model(
        callbacks=[history, callbacks.ProgbarLogger(), *loggers],
        metrics=["sparse_categorical_crossentropy"],
    )
    val = run.metrics["val"]
    assert run.metrics["recipe"] == "probe" and len(read_csv("log.csv")) == 1
    assert history.history == {
        "val_accuracy": [val["accuracy"]],
        "val_loss": [val["loss"]],
        "val_sparse_categorical_crossentropy": [pytest.approx(val["loss"], abs=1e-5)],
    }


@pytest.mark.parametrize(
    ("callback", "expected"),
    [
        (callbacks.LambdaCallback(on_epoch_end=print), []),
        (callbacks.LambdaCallback(on_train_batch_end=print), ["callbacks"]),
        (callbacks.EarlyStopping(), ["callbacks"]),
        (callbacks.Callback(), ["callbacks"]),
    ],
)
def test_only_callbacks_that_need_training_steps_are_explicit(callback, expected):
    assert KerasOptions([callbacks.History(), callback]).list_explicit() == expected
