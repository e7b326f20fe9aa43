"""A task that implements only the abstract methods works in every command."""

import re
from dataclasses import dataclass
from typing import NamedTuple

import keras
import numpy as np
import pytest

import finetune
from finetune._internal.layer_spec import LayerSpec
from finetune.data.targets import Value
from finetune.tasks import TASKS, Task
from finetune.tasks.base import Calibration
from tests.helpers import ROOT, create_image, read_csv_rows, run_cli, save_image


class FractionPrediction(NamedTuple):
    path: str
    fraction: float | None
    error: str | None = None
    unfamiliar: bool | None = None

    def to_row(self):
        return [self.fraction]


@dataclass(frozen=True)
class Fraction(Task):
    """A percentage for each image, such as "40%"."""

    name = "fraction"
    metric_names = ("closeness", "max_error")
    columns = ("fraction",)

    @classmethod
    def from_index(cls, index):
        return cls(("fraction",)), index

    def parse_target(self, label):
        return Value(float(label[:-1]) / 100 if label.endswith("%") else float(label))

    def encode_targets(self, targets):
        return np.array([target.value for target in targets])

    def calibrate(self, scores, labels, balanced, groups=None):
        return Calibration(
            self, *np.polyfit(scores[:, 0], np.log(labels / (1 - labels)), 1).tolist()
        )

    def apply_activation(self, logits):
        return 1 / (1 + np.exp(-logits))

    def describe_activation(self):
        return [LayerSpec("Activation", {"activation": "sigmoid", "name": self.output_name})]

    def create_loss(self, label_smoothing):
        return keras.losses.BinaryCrossentropy(from_logits=True)

    def decode_outputs(self, outputs):
        return outputs[:, 0].round(1)

    def compute_metrics(self, outputs, labels):
        errors = np.abs(outputs[:, 0] - labels)
        return {
            "closeness": float(1 - errors.mean()),
            "max_error": float(errors.max()),
            "loss": float(np.square(errors).mean()),
            "photos": len(labels),
        }

    def create_prediction(self, path, output, top_k=1):
        if isinstance(output, str):
            return FractionPrediction(path, None, output)
        return FractionPrediction(path, float(output[0]))


@pytest.fixture
def fraction_table(tmp_path, monkeypatch):
    monkeypatch.setitem(TASKS, Fraction.name, Fraction)
    rows = ["path,label,split"]
    for index in range(80):
        percent = 10 + 20 * (index % 5)
        path = save_image(
            create_image(index, (2 * percent + 20, 120, 120)), tmp_path / f"{index}.png"
        )
        rows.append(f"{path},{percent}%,{'train' if index < 60 else 'test'}")
    (table := tmp_path / "labels.csv").write_text("\n".join(rows))
    return table


def test_minimal_task_works_in_every_command(
    fraction_table, train_tiny_model, tiny_model_overrides, capsys
):
    run = train_tiny_model("task=fraction", "recipe=probe", data=fraction_table)
    closeness, image = run.metrics["test"]["closeness"], fraction_table.with_name("64.png")
    assert closeness > 0.9 and run.metrics["verdict"]["better_than_baseline"]
    assert "test closeness" in run.directory.report.read_text()
    assert len(read_csv_rows(run.directory.label_issues)) == 60
    [prediction] = finetune.load(run.path).predict([image])
    assert isinstance(prediction, FractionPrediction)
    assert prediction.fraction == pytest.approx(0.9, abs=0.1)
    run_cli("evaluate", f"run={run.path}", f"data.path={fraction_table}")
    assert f"closeness {closeness:.3f}" in capsys.readouterr().out
    run.export("onnx", "model.onnx")
    run_cli("predict", f"run={run.path}", f"images={image}", "export=model.onnx", "output=out.csv")
    assert float(read_csv_rows("out.csv")[0]["fraction"]) == pytest.approx(
        prediction.fraction, abs=1e-3
    )
    assert read_csv_rows(run.explain([image], "heatmaps"))[0]["label"] == "fraction"
    run_cli("inspect", *tiny_model_overrides, "task=fraction", f"data.path={fraction_table}")

    tuned = train_tiny_model("task=fraction", "recipe=tail", "train.epochs=1", data=fraction_table)
    expected = closeness - tuned.metrics["test"]["closeness"]
    assert run.compare(tuned)["difference"] == pytest.approx(expected)
    with pytest.raises(finetune.FinetuneError, match="does not support task=fraction"):
        run.threshold("strict", label="fraction", min_recall=0.9)


def test_label_that_the_task_cannot_parse_is_reported_with_its_row(
    fraction_table, train_tiny_model
):
    fraction_table.write_text(fraction_table.read_text().replace("30%", "half", 1))
    with pytest.raises(finetune.FinetuneError, match='row 3: "half" is not a label'):
        train_tiny_model("task=fraction", data=fraction_table)


@pytest.mark.parametrize("name", TASKS)
def test_task_is_one_package_and_one_registry_entry(name):
    """Besides the registry, only the inference of `task=auto` may name a task."""
    source = ROOT / "finetune"
    pattern = re.compile(rf'"{name}"|tasks\.{name}\b|\b{TASKS[name].__name__}\b')
    files = {
        path.relative_to(source).as_posix()
        for path in source.rglob("*.py")
        if path.parent != source / "tasks" / name and pattern.search(path.read_text())
    }
    expected = {"tasks/__init__.py", *([] if TASKS[name].is_dense else ["tasks/inference.py"])}
    if name == "segmentation":  # also a key of COCO, and a directory of Pascal VOC
        expected |= {"data/readers/regions/coco.py", "data/readers/regions/source.py"}
    assert files == expected


def test_task_has_at_most_ten_abstract_methods():
    assert len(Task.__abstractmethods__) <= 10
