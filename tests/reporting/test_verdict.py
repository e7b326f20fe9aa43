import shlex
import shutil
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import yaml

import finetune
from finetune.artifacts.run_directory import RunDirectory
from finetune.config.compose import escape_interpolations, load_config
from finetune.config.overrides import read_overrides
from finetune.heads.base import FeatureBlock, FeatureSet
from finetune.heads.linear import LinearHead
from finetune.reporting.next_step import choose_next_step
from finetune.reporting.verdict import estimate_gain_from_doubling
from finetune.tasks import Multiclass
from tests.helpers import (
    CLASS_COLORS,
    create_class_directories,
    create_image,
    read_csv_rows,
    run_cli,
    save_image,
)


def create_mislabelled_images(root):
    create_class_directories(root, 20)
    return {
        str(save_image(create_image([7, n], CLASS_COLORS["red"]), root / f"blue/{n}.png"))
        for n in range(5)
    }


def run_next_step(run, *overrides):
    run_cli(*shlex.split(run.metrics["verdict"]["next"]["command"])[3:], *overrides)


def test_the_verdict_comes_first_and_states_each_metric_once(train_tiny_model, capsys):
    run = train_tiny_model()
    stderr, verdict = capsys.readouterr().err, run.metrics["verdict"]
    assert verdict["better_than_baseline"] and verdict["baseline"] == pytest.approx(1 / 3)
    assert verdict["interval"] == run.metrics["test"]["accuracy_interval"]
    starts = ["Verdict: The model is clearly", "Test accuracy", "Out-of-fold", "Report:", "Next: "]
    assert [s for line in stderr.splitlines() for s in starts if line.startswith(s)] == starts
    assert all(sentence in stderr for sentence in verdict["findings"] + verdict["caveats"])
    assert "the same folds selected the pooling and temperature" in stderr


@pytest.mark.parametrize("labels", ["a b c", "a;b b c;a c", "0.5 1.5 7.25"])
def test_a_model_of_random_labels_says_so_and_offers_a_command_that_runs(
    labels, train_tiny_model, tmp_path
):
    random, paths = (
        np.random.default_rng(0),
        sorted(create_class_directories(tmp_path, 30).glob("*/*")),
    )
    rows = (f"{path},{random.choice(labels.split())}\n" for path in paths)
    (table := tmp_path / "it's (1).csv").write_text("path,label\n" + "".join(rows))
    verdict = (run := train_tiny_model(data=table)).metrics["verdict"]
    assert "no better than" in verdict["summary"] and not verdict["better_than_baseline"]
    assert "is slightly optimistic" in verdict["caveats"][0]
    run_next_step(run)
    assert Path("batch.png").exists()


@pytest.mark.parametrize("settings", [[], ["data.val_fraction=0.3"], ["train.epochs=2"]])
def test_every_image_is_ranked_and_the_wrong_labels_come_first(
    settings, train_tiny_model, tmp_path
):
    wrong = create_mislabelled_images(tmp_path / "train")
    create_class_directories(tmp_path / "test", 8, seed=1)
    run = train_tiny_model(*settings, data=tmp_path)
    rows = read_csv_rows(run.directory.label_issues)
    assert list(rows[0])[:3] == ["path", "label", "predicted"] and len(rows) == 65
    assert {(r["path"], r["label"], r["predicted"]) for r in rows[:5]} == {
        (path, "blue", "red") for path in wrong
    }
    assert run.metrics["verdict"]["learning_curve"]


def test_a_fine_tuned_model_still_ranks_every_image_also_after_a_resume(train_tiny_model, tmp_path):
    import keras

    class InterruptTraining(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            if epoch == 1:
                raise KeyboardInterrupt

    root, settings = create_class_directories(tmp_path, 20), ["train.epochs=2", "train.lr=1e-3"]
    full = train_tiny_model(
        *settings, data=root, output="full", callbacks=[keras.callbacks.Callback()]
    )
    with pytest.raises(KeyboardInterrupt):
        train_tiny_model(*settings, data=root, output="resumed", callbacks=[InterruptTraining()])
    resumed = train_tiny_model(
        *settings, data=root, output="resumed", callbacks=[keras.callbacks.Callback()]
    )
    assert (
        full.metrics["kept"]["stage"] == "tail"
        and len(read_csv_rows(full.directory.label_issues)) == 60
    )
    assert read_csv_rows(resumed.directory.label_issues) == read_csv_rows(
        full.directory.label_issues
    )


def test_many_wrong_labels_make_their_review_the_next_step(train_tiny_model, tmp_path):
    rows, names = ["path,label\n"], [*CLASS_COLORS]
    for n in range(12):
        true_label, wrong_label = names[n % 3], names[(n + 1 + n // 6) % 3]
        path = save_image(
            create_image([7, n], CLASS_COLORS[true_label]), tmp_path / wrong_label / f"{n}.png"
        )
        rows.append(f"{path},{true_label}\n")
    run = train_tiny_model(data=create_class_directories(tmp_path, 50))
    run.directory.corrections.write_text("".join(rows))
    run_next_step(run, "hydra.run.dir=again")
    verdict = finetune.load("again").metrics["verdict"]
    assert verdict["figure"] > run.metrics["verdict"]["figure"]
    assert not verdict["likely_wrong_labels"] and "label issues" not in verdict["next"]["why"]


def test_a_class_of_one_image_is_neither_flagged_nor_evaluated(train_tiny_model, tmp_path):
    singleton = save_image(
        create_image(7, CLASS_COLORS["red"]),
        create_class_directories(tmp_path, 12) / "pink/only.png",
    )
    run = train_tiny_model(data=tmp_path)
    assert read_csv_rows(run.directory.label_issues)[-1]["path"] == str(singleton)
    assert run.metrics["verdict"]["too_few"] == ["pink"]


def test_a_rare_weak_class_makes_class_weights_the_next_step(train_tiny_model, tmp_path):
    create_class_directories(
        tmp_path, 90, colors={"usual": (120, 120, 120), "green": CLASS_COLORS["green"]}
    )
    run = train_tiny_model(
        data=create_class_directories(tmp_path, 14, seed=1, colors={"rare": (126, 120, 120)})
    )
    assert run.metrics["verdict"]["weak"] == ["rare"]
    run_next_step(run, "hydra.run.dir=again")
    recalls = [
        r.metrics["val"]["per_class"]["rare"]["recall"] for r in (run, finetune.load("again"))
    ]
    assert recalls[0] < recalls[1]


def test_a_tiny_test_split_does_not_fail_a_good_model(train_tiny_model, tmp_path):
    create_class_directories(tmp_path / "train", 12)
    create_class_directories(tmp_path / "test", 2, seed=1, colors={"red": CLASS_COLORS["red"]})
    verdict = train_tiny_model(data=tmp_path).metrics["verdict"]
    assert verdict["better_than_baseline"] and "too small" in verdict["caveats"][0]


def test_one_mistyped_number_that_ruins_the_model_is_the_top_label_issue(
    train_tiny_model, tmp_path
):
    paths = sorted(create_class_directories(tmp_path, 14).glob("*/*"))
    rows = (f"{path},{999.5 if n == 5 else n // 14 + 0.5}\n" for n, path in enumerate(paths))
    (table := tmp_path / "labels.csv").write_text("path,label\n" + "".join(rows))
    run = train_tiny_model(data=table)
    assert read_csv_rows(run.directory.label_issues)[0]["path"] == str(paths[5])
    assert "review the report's label issues" in run.metrics["verdict"]["next"]["why"]


def compute_learning_curve(count, spread, duplicate_count=1, classes=10):
    random = np.random.default_rng(0)
    labels, centers = np.arange(count) % classes, random.normal(size=(classes, 300))
    x = (centers[labels] + spread * random.normal(size=(count, 300))).astype("f4")
    groups = np.tile(np.arange(count), duplicate_count)
    task, labels = Multiclass(tuple(map(str, range(classes)))), labels[groups]
    return LinearHead.fit(
        FeatureSet(x[groups].__getitem__, [FeatureBlock("all", [300], 1)], labels, labels, groups),
        task,
    ).learning_curve


@pytest.mark.parametrize(("metric", "expected"), [(0.0, "preset=best"), (None, "predict")])
def test_a_metric_of_zero_differs_from_an_unmeasured_one(
    train_tiny_model, tmp_path, metric, expected
):
    run = train_tiny_model()
    (directory := RunDirectory(tmp_path)).config.write_text(
        yaml.safe_dump(escape_interpolations(asdict(load_config("data.path=images"))))
    )
    result = SimpleNamespace(network=run, metrics=run.metrics, label_issues=[])
    verdict = run.metrics["verdict"] | {"figure": metric}
    step = choose_next_step(directory, run.directory.read_plan(), result, verdict)
    assert expected in step["command"]


def test_the_learning_curve_predicts_the_gain_from_twice_the_images():
    half, full = compute_learning_curve(500, 7), compute_learning_curve(1000, 7)
    assert full[-2]["figure"] == pytest.approx(half[-1]["figure"], abs=0.05)
    gained = full[-1]["figure"] - half[-1]["figure"]
    assert estimate_gain_from_doubling(half) == pytest.approx(gained, abs=0.04) and gained > 0.05
    assert estimate_gain_from_doubling(compute_learning_curve(500, 1)) < 0.01


def test_duplicates_do_not_inflate_the_learning_curve():
    assert (
        max(point["figure"] for point in compute_learning_curve(200, 1000, duplicate_count=4)) < 0.2
    )


@pytest.mark.parametrize(
    "overrides",
    [
        [],
        ["data.path=/my images/${x} (1),é", "data.classes=[a,'b c','007']", "preset=quick"],
        ["model=resnet18", "model.size=64", "recipe=tail", "train.lr=1e-5", "augment=overhead"],
        ["data=imagenette", "recipe=tail", "recipe.stages.1.epochs=9", "train.freeze='3'"],
    ],
)
def test_settings_round_trip_through_their_overrides(overrides):
    config = load_config(*overrides)
    Path("config.yaml").write_text(
        yaml.safe_dump(escape_interpolations(asdict(config)), sort_keys=False)
    )
    args = [f"{key}={value}" for key, value in read_overrides(Path("config.yaml")).items()]
    assert load_config(*args) == config and len(args) <= len(overrides) + 4


def test_a_format_1_run_has_a_verdict_in_the_terminal_and_in_a_notebook(capsys):
    shutil.copytree(Path(__file__).parents[1] / "runs/format_1", "old")
    run_cli("resume", "run=old")
    assert "Test accuracy 1.000" in capsys.readouterr().err
    assert "Test accuracy 1.000" in finetune.load("old")._repr_html_()
