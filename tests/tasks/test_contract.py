"""One suite of checks that every task with image-level labels passes.

tests/dense/test_contract.py has the same for the dense tasks.
"""

import json
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import pytest

import finetune
from finetune.tasks import TASKS, load_task
from tests.helpers import create_image, read_csv_rows, run_cli, save_image, serve_run

LABELS = {
    "multiclass": lambda color: ("red", "green", "blue")[np.argmax(color)],
    "multilabel": lambda color: ";".join(np.array(["red", "green", "blue"])[color > 125]),
    "regression": lambda color: f"{1000 + 2.5 * color[0] + 0.25:.2f}",
}


@pytest.fixture(scope="module", params=[name for name in TASKS if not TASKS[name].is_dense])
def label_table(request, tmp_path_factory):
    root, random = tmp_path_factory.mktemp(request.param), np.random.default_rng(0)
    rows = ["path,what,split"]
    for n in range(200):
        color = random.choice([40, 80, 170, 210], 3, replace=False)
        save_image(create_image(n, color), root / f"{n}.png")
        rows.append(f"{n}.png,{LABELS[request.param](color)},{'train' if n < 140 else 'test'}")
    (root / f"{request.param}.csv").write_text("\n".join(rows))
    return root / f"{request.param}.csv"


@pytest.fixture(scope="module", params=["probe", "tail"])
def trained_run(request, label_table, tiny_model_overrides, tmp_path_factory):
    settings = [*tiny_model_overrides[1:], f"recipe={request.param}"]
    return finetune.train(label_table, "keras", settings, output=tmp_path_factory.mktemp("run"))


def test_task_is_inferred_and_learned(trained_run, label_table):
    assert (
        json.loads(trained_run.directory.metadata.read_text())["task"]
        == trained_run.task.name
        == label_table.stem
    )
    assert list(trained_run.metrics["test"])[:2] == list(trained_run.task.metric_names)
    assert trained_run.metrics["test"][trained_run.task.metric_names[0]] > 0.85


def test_the_server_agrees_with_predict(trained_run, label_table):
    paths = [label_table.with_name(f"{n}.png") for n in range(140, 146)]
    with serve_run(trained_run) as client:
        files = [("files", (str(path), path.read_bytes())) for path in paths]
        served = client.post("/predict", files=files).json()["predictions"]
    expected = json.loads(json.dumps([row._asdict() for row in trained_run.predict(paths)]))
    assert [list(row) for row in served] == [list(row) for row in expected]
    for actual, value in zip(*map(keras.tree.flatten, (served, expected)), strict=True):
        assert actual == (pytest.approx(value, rel=1e-4) if isinstance(value, float) else value)


def test_saved_model_predict_and_evaluate_reproduce_the_stored_predictions(
    trained_run, label_table
):
    task, saved = (
        trained_run.task,
        [r for r in read_csv_rows(trained_run.directory.predictions) if r["split"] == "test"],
    )
    crops = np.stack([trained_run.metadata.decoder.decode_centered(row["path"]) for row in saved])
    outputs = np.asarray(keras.saving.load_model(trained_run.directory.model)(crops))
    metrics = task.compute_metrics(
        outputs, task.encode_targets([task.parse_target(row["label"]) for row in saved])
    )
    for actual in (metrics, trained_run.evaluate(label_table)):
        for name in (*task.metric_names, "loss"):
            assert actual[name] == pytest.approx(trained_run.metrics["test"][name], rel=1e-3)
    run_cli("predict", f"run={trained_run.path}", f"images={label_table}", "output=out.csv")
    predictions = {row["path"]: row for row in read_csv_rows("out.csv")}
    columns = ["path", *task.get_columns()]
    assert list(predictions[saved[0]["path"]])[: len(columns)] == columns
    for row in saved:
        cell = predictions[row["path"]][task.get_columns()[0]]
        assert cell == row["predicted"] or float(cell) == pytest.approx(float(row["predicted"]))


def test_task_round_trips_through_json(trained_run):
    assert load_task(json.loads(json.dumps(trained_run.task.to_json()))) == trained_run.task


def test_a_margin_is_never_crossed_by_a_smaller_change(trained_run):
    task, random = trained_run.task, np.random.default_rng(0)
    logits = random.normal(0, 2, (500, len(task.classes))).astype("f4")
    is_safe = task.compute_margins(logits) > 0.3
    perturbed = logits + random.uniform(-0.03, 0.03, logits.shape).astype("f4")
    before, after = (
        task.decode_outputs(task.apply_activation(x))[is_safe] for x in (logits, perturbed)
    )
    assert is_safe.mean() > 0.5
    if before.dtype.kind == "f":
        assert np.abs(before - after).max() < 0.04 * before.std()
    else:
        assert np.array_equal(before, after)


def test_dataframes_sweeps_and_inspect_support_the_task(label_table, tiny_model_overrides, capsys):
    frame = pd.read_csv(label_table, keep_default_na=False)
    frame["path"] = [str(label_table.parent / name) for name in frame["path"]]
    task = finetune.train(frame, "keras", tiny_model_overrides[1:]).task
    assert task.name == label_table.stem
    run_cli(
        "-m",
        *tiny_model_overrides,
        f"data.path={label_table}",
        "probe.l2=0.1,3",
        "hydra.sweep.dir=out",
    )
    metrics = [
        float(row[f"val_{task.metric_names[0]}"]) for row in read_csv_rows("out/results.csv")
    ]
    assert metrics == sorted(metrics, reverse=True) and len(metrics) == 2
    run_cli("inspect", *tiny_model_overrides, f"data.path={label_table}")
    assert capsys.readouterr().out.count("140") and Path("batch.png").exists()
