"""What every head must satisfy. Add a new head to HEADS."""

from dataclasses import dataclass, replace

import keras
import numpy as np
import pytest

import finetune
from finetune.heads.base import FeatureBlock, FeatureSet
from finetune.heads.linear import LinearHead
from finetune.heads.ood import OODHead
from finetune.tasks import Multiclass
from tests.helpers import read_csv_rows


@dataclass(frozen=True)
class SoftsignHead:
    """A minimal TaskHead that is not linear: the linear probe on squashed features."""

    linear: LinearHead

    @classmethod
    def fit(cls, features, objective, l2=None):
        def read(rows):
            x = features.read(rows)
            return x / (1 + np.abs(x))

        fit = LinearHead.fit(replace(features, read=read), objective, l2)
        return replace(fit, head=cls(fit.head))

    def predict(self, features):
        return self.linear.predict(features / (1 + np.abs(features)))

    def build_layers(self, features):
        return self.linear.build_layers(keras.layers.Activation("softsign")(features))

    def rescale(self, scale, shift):
        return SoftsignHead(self.linear.rescale(scale, shift))

    @classmethod
    def from_model(cls, model):
        return cls(LinearHead.from_model(model))


HEADS = [LinearHead, OODHead, SoftsignHead]


@pytest.mark.parametrize("head_class", HEADS)
def test_predict_equals_the_layers_before_and_after_saving(head_class, tmp_path):
    labels, groups = np.arange(60) % 3, np.arange(60)
    x = np.random.default_rng(0).normal(labels[:, None], size=(60, 1100)).astype("f4")
    blocks = [FeatureBlock("first", [100, 200], 1), FeatureBlock("second", [800], 1)]
    features = FeatureSet(x.__getitem__, blocks, labels, labels, groups)
    fit = head_class.fit(features, Multiclass(("a", "b", "c")))
    expected = fit.head.predict(x)
    assert fit.scores.shape == expected.shape and fit.groups.shape == groups.shape

    inputs = keras.Input(x.shape[1:])
    model = keras.Model(inputs, fit.head.build_layers(inputs))
    model.save(path := tmp_path / "head.keras")
    loaded = keras.saving.load_model(path)
    assert all(type(operation).__module__.startswith("keras.") for operation in loaded.operations)
    for outputs in (model(x), loaded(x)):
        np.testing.assert_allclose(outputs, expected, rtol=1e-4, atol=1e-5)
    if hasattr(head_class, "from_model"):
        restored = head_class.from_model(loaded).rescale(2, 1)
        np.testing.assert_allclose(restored.predict(x), 2 * expected + 1, atol=1e-5)


@pytest.mark.parametrize(
    ("overrides", "stage"),
    [
        ("recipe=probe", "probe"),
        ("recipe=tail train.epochs=1", "head"),
        ("train.freeze=all train.epochs=1", "tail"),
    ],
)
def test_a_task_with_a_new_head_trains_and_predicts(
    train_tiny_model, monkeypatch, overrides, stage
):
    monkeypatch.setattr(Multiclass, "head", SoftsignHead)
    run = finetune.load(train_tiny_model(*overrides.split()).path)
    assert isinstance(run.network.head, SoftsignHead) and run.metrics["test"]["accuracy"] > 0.9
    assert run.metrics["kept"]["stage"] == stage
    rows = [row for row in read_csv_rows(run.directory.predictions) if row["split"] == "test"]
    paths = [row["path"] for row in rows]
    expected = pytest.approx([float(row["confidence"]) for row in rows], abs=1e-3)
    assert [prediction.confidence for prediction in run.predict(paths)] == expected
    images = np.stack([*map(run.metadata.decoder.decode_centered, paths)])
    assert np.max(keras.saving.load_model(run.directory.model)(images), 1) == expected
