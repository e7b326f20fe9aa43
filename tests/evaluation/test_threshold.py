import json
import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import keras
import numpy as np
import pytest
from PIL import Image
from scipy.stats import norm

import finetune
from finetune._internal.files import compute_checksum
from finetune.artifacts.scores import MAX_STORED_OUTPUTS, SplitScores, read_scores, write_scores
from finetune.data.index import Sample
from finetune.data.targets import ClassLabel
from finetune.evaluation.thresholding import _recompute_near_cutoff
from finetune.evaluation.thresholds import ThresholdRule, select_cutoff
from finetune.tasks import Multiclass
from tests.helpers import (
    ROOT,
    create_class_directories,
    create_image,
    read_csv_rows,
    run_cli,
    save_image,
)

# Close enough for a small model to confuse them.
SIMILAR_COLORS = {"dent": (128, 120, 120), "good": (116, 120, 120), "scratch": (120, 132, 120)}


@pytest.fixture(scope="module")
def defect_images(tmp_path_factory):
    root = tmp_path_factory.mktemp("images")
    create_class_directories(root / "train", 60, colors=SIMILAR_COLORS)
    create_class_directories(root / "test", 25, seed=1, colors=SIMILAR_COLORS)
    for n in range(12):
        save_image(create_image([9, n]), root / "unlabelled" / f"{n}.png")
    return root


@pytest.fixture(scope="module")
def base_run(defect_images, tiny_model_overrides, tmp_path_factory):
    args = [*tiny_model_overrides[1:], "recipe=probe"]
    return finetune.train(defect_images, "keras", args, output=tmp_path_factory.mktemp("base_run"))


def predict_with_keras(run, paths):
    model = keras.saving.load_model(run.directory.model)
    return np.asarray(model(np.stack([np.asarray(Image.open(path)) for path in paths])))


@pytest.mark.parametrize("name", ["recall", "precision"])
def test_the_requirement_holds_on_new_images_with_90_percent_confidence_and_a_small_margin(name):
    random, is_positive = np.random.default_rng(0), np.arange(900) < 300
    rule = ThresholdRule("x", **{f"min_{name}": 0.9})
    groups = np.arange(900)
    cutoffs = np.array(
        [
            select_cutoff(rule, random.normal(2.5 * is_positive), is_positive, groups)
            for _ in range(200)
        ]
    )
    true_positives, false_positives = norm.sf(cutoffs - 2.5), 2 * norm.sf(cutoffs)
    true = (
        true_positives if name == "recall" else true_positives / (true_positives + false_positives)
    )
    assert (true >= 0.9).mean() >= 0.85
    assert true.mean() < 0.94


def simulate_selection(rule, draw_scores, compute_true_rate, trials=200):
    """Return the numbers of accepted thresholds, and of those that miss the requirement."""
    cutoffs = []
    for _ in range(trials):
        with suppress(finetune.FinetuneError):
            cutoffs.append(select_cutoff(rule, *draw_scores()))
    return len(cutoffs), int(
        (compute_true_rate(np.array(cutoffs)) < max(rule.minimums.values())).sum()
    )


def test_recall_holds_for_new_groups_where_groups_of_unequal_size_share_their_scores():
    random = np.random.default_rng(0)

    def draw_scores():
        groups = np.repeat(np.arange(180), random.integers(1, 12, 180))
        return random.normal(2.5 * (np.arange(180) < 60))[groups], groups < 60, groups

    rule = ThresholdRule("x", min_recall=0.9)
    accepted, missed = simulate_selection(rule, draw_scores, lambda cutoffs: norm.sf(cutoffs - 2.5))
    assert accepted == 200 and missed <= 20


@pytest.mark.parametrize(("ceiling", "min_accepted"), [(0.895, 0), (0.97, 180)])
def test_precision_is_corrected_for_testing_many_thresholds(ceiling, min_accepted):
    """Wrong labels hold the precision of every threshold under `ceiling`."""
    random, groups = np.random.default_rng(0), np.arange(1800)

    def draw_scores():
        positive = groups < 600
        return random.normal(4 * positive), positive & (random.random(1800) < ceiling), groups

    def compute_precision(cutoffs):
        return ceiling / (1 + 2 * norm.sf(cutoffs) / norm.sf(cutoffs - 4))

    accepted, missed = simulate_selection(
        ThresholdRule("x", min_precision=0.9), draw_scores, compute_precision
    )
    assert accepted >= min_accepted and missed <= 20


def test_precision_is_found_where_only_the_most_confident_predictions_have_it():
    index = np.arange(3000)
    expected = (index < 150) | (index % 3 == 0)
    assert (
        150
        <= -select_cutoff(ThresholdRule("x", min_precision=0.9), -1.0 * index, expected, index)
        < 170
    )


@pytest.mark.parametrize("name", ["recall", "precision"])
def test_duplicates_do_not_support_a_requirement(name):
    rule, groups = ThresholdRule("x", **{f"min_{name}": 0.95}), np.arange(1500) // 15
    with pytest.raises(finetune.FinetuneError, match=r"at least 45 independent .* has 44: dup"):
        select_cutoff(rule, 1.0 * (groups < 44), groups < 44, groups)
    assert select_cutoff(rule, 1.0 * (groups < 45), groups < 45, groups) == 0.5


def test_requirement_that_the_scores_cannot_support_is_rejected():
    groups = np.arange(200)
    is_positive = groups < 40
    with pytest.raises(finetune.FinetuneError, match=r"at least 114 .* has 40(.|\n)*0\.94 or less"):
        select_cutoff(ThresholdRule("x", min_recall=0.98), is_positive * 1.0, is_positive, groups)
    assert (
        select_cutoff(ThresholdRule("x", min_recall=0.94), is_positive * 1.0, is_positive, groups)
        == 0.5
    )
    noise = np.random.default_rng(0).normal(size=200)
    for rule, margins in (
        (ThresholdRule("x", min_precision=0.8), noise),
        (ThresholdRule("x", min_recall=0.9), noise - is_positive),
        (ThresholdRule("x", None, 0.9, 0.9), noise + is_positive),
    ):
        with pytest.raises(finetune.FinetuneError, match="no threshold gives"):
            select_cutoff(rule, margins, is_positive, groups)


def test_everything_in_the_new_run_follows_the_rule(base_run, defect_images, capsys):
    moved = finetune.load(shutil.copytree(base_run.path, "moved"))
    Path("moved/model.onnx").write_text("an export of the old model")
    untouched = compute_checksum(moved.path)
    run_cli("threshold", "run=moved", "label=Dent", "min_recall=0.9", "output=strict")
    stderr, run = capsys.readouterr().err, finetune.load("latest")
    assert (run.path.name, compute_checksum(moved.path)) == ("strict", untouched)
    assert {p.name for p in run.path.iterdir()} == {p.name for p in base_run.directory.list_files()}
    [record], val = run.metrics["thresholds"], run.metrics["val"]
    assert val["per_class"]["dent"]["recall"] == record["val"]["recall"] > 0.9
    assert (
        record["before"]["val"]["recall"] == base_run.metrics["val"]["per_class"]["dent"]["recall"]
    )
    assert record["val"]["false_alarms"] > record["before"]["val"]["false_alarms"]
    for text in (stderr, run.directory.report.read_text()):
        assert f"{record['test']['false_alarms']} false positives" in text
        assert "and required threshold" in text
        assert ".partial" not in text

    rows = [row for row in read_csv_rows(run.directory.predictions) if row["split"] == "test"]
    paths, labels = ([row[key] for row in rows] for key in ("path", "predicted"))
    assert (
        [a.label for a in run.predict(paths)]
        == labels
        != [a.label for a in base_run.predict(paths)]
    )
    agreed = np.array(run.classes)[predict_with_keras(run, paths).argmax(1)] == labels
    assert agreed.mean() > 0.95  # Keras resizes in floating point
    metrics = run.evaluate(defect_images)
    assert metrics["per_class"] == run.metrics["test"]["per_class"]
    assert metrics["loss"] == pytest.approx(run.metrics["test"]["loss"], abs=1e-4)
    unlabelled = read_csv_rows(run.directory.unlabelled)
    confidences = [
        prediction.confidence for prediction in run.predict([r["path"] for r in unlabelled])
    ]
    assert [float(row["confidence"]) for row in unlabelled] == pytest.approx(confidences, abs=1e-4)
    run.export("onnx", "strict.onnx")
    run_cli(
        "predict",
        "run=strict",
        f"images={defect_images / 'test'}",
        "export=strict.onnx",
        "output=a.csv",
    )
    assert {r["path"]: r["label"] for r in read_csv_rows("a.csv")} == dict(
        zip(paths, labels, strict=True)
    )


def test_other_than_flags_every_other_class_and_needs_no_images(
    tiny_model_overrides, defect_images
):
    copied = shutil.copytree(defect_images, Path("copied"))
    run = finetune.train(copied, "keras", [*tiny_model_overrides[1:], "recipe=probe"])
    shutil.rmtree(copied)
    new = run.threshold("new", other_than="good", min_recall=0.95)
    rows = [row for row in read_csv_rows(new.directory.predictions) if row["split"] == "train"]
    detected = [row["predicted"] != "good" for row in rows if row["label"] != "good"]
    assert 1 > np.mean(detected) == new.metrics["thresholds"][0]["val"]["recall"] > 0.95
    preview_counts = [
        saved.directory.report.read_text().count("data:image/") for saved in (run, new)
    ]
    assert preview_counts[0] == preview_counts[1]


def test_a_run_with_a_threshold_supports_every_command(base_run, defect_images, capsys):
    strict = base_run.threshold("strict", label="dent", min_recall=0.93)
    relaxed = strict.threshold("relaxed", label="dent", min_recall=0.6)
    direct = base_run.threshold("direct", label="dent", min_recall=0.6)
    assert relaxed.metrics["test"]["per_class"] == direct.metrics["test"]["per_class"]
    assert len(relaxed.metrics["thresholds"]) == 1
    with pytest.raises(finetune.FinetuneError, match="would break the rule"):
        strict.threshold("both", label="good", min_recall=0.93)
    both = strict.threshold("both", label="scratch", min_recall=0.1)
    assert [record["label"] for record in both.metrics["thresholds"]] == ["scratch", "dent"]
    run_cli("resume", "run=strict")
    assert 'a recall of 0.93 for "dent"' in capsys.readouterr().err
    comparison = strict.compare(base_run)
    assert comparison["run"]["accuracy"] == strict.metrics["test"]["accuracy"]
    assert {row["run"] for row in comparison["changed_photos"]} == {"dent"}
    again = finetune.train(
        defect_images, overrides=[f"model.weights={strict.path}", "recipe=probe"]
    )
    assert "thresholds" not in again.metrics
    assert again.metrics["test"]["accuracy"] == base_run.metrics["test"]["accuracy"]


def test_tag_threshold_is_included_in_the_saved_model(train_tiny_model, defect_images):
    paths = sorted(defect_images.glob("train/*/*"))
    rows = (f"{path},{path.parent.name}{';odd' * (n % 2)}\n" for n, path in enumerate(paths))
    Path("tags.csv").write_text("path,label\n" + "".join(rows))
    run = train_tiny_model("recipe=probe", data="tags.csv")
    new = run.threshold("new", label="dent", min_recall=0.9)
    assert json.loads(new.directory.metadata.read_text())["thresholds"] == [
        0.5,
        *run.task.thresholds[1:],
    ]
    after, before = (saved.metrics["val"]["per_class"] for saved in (new, run))
    assert after["dent"]["recall"] > 0.9
    assert after["good"] == before["good"]
    has_tag = ["dent" in prediction.labels for prediction in new.predict(paths)]
    assert np.mean((predict_with_keras(new, paths)[:, 0] >= 0.5) == has_tag) > 0.95
    with pytest.raises(finetune.FinetuneError, match="no meaning for tags"):
        run.threshold("other", other_than="good", min_recall=0.9)


def test_half_precision_outputs_near_the_new_threshold_are_recomputed_in_float32(
    train_tiny_model, defect_images
):
    run = train_tiny_model("recipe=probe", "precision=bfloat16", data=defect_images)
    new = run.threshold("new", label="dent", min_recall=0.9)
    scores = read_scores(new.directory.scores, new.task)["test"]
    close = np.abs(np.log(scores.outputs[:, 0] / scores.outputs[:, 1:].max(1))) < 0.25
    predictions = new.predict([sample.name for sample in scores.samples], precision="float32")
    gaps = np.abs([prediction.confidence for prediction in predictions] - scores.outputs.max(1))
    assert gaps[close].max() < 1e-4 < gaps[~close].max()


def test_the_recomputed_range_follows_the_int8_error(default_run, monkeypatch):
    if default_run.directory.read_plan().backbones[0].precision != "int8":
        pytest.skip("this machine does not select int8")
    task, scores = default_run.task, read_scores(default_run.directory.scores, default_run.task)
    threshold, samples = task.create_threshold("red", False), scores["test"].samples
    predictor = default_run.get_predictor("float32")
    pixels = np.stack([default_run.metadata.decoder.decode_centered(s.name) for s in samples])
    outputs = predictor(pixels)
    cutoff = float(np.median(margins := threshold.compute_margins(outputs)))
    noisy = task.apply_activation(
        np.log(outputs) + np.random.default_rng(0).normal(0, 2, outputs.shape)
    )
    assert ((threshold.compute_margins(noisy) > cutoff) != (margins > cutoff)).any()
    metadata = replace(default_run.metadata, int8_margin=14)  # five deviations of that noise
    monkeypatch.setattr(default_run, "metadata", metadata)
    recomputed = _recompute_near_cutoff(
        default_run, replace(scores["test"], outputs=noisy), threshold, cutoff, lambda: predictor
    )
    assert np.array_equal(threshold.compute_margins(recomputed.outputs) > cutoff, margins > cutoff)


def test_fine_tuned_run_selects_on_its_validation_images(train_tiny_model, defect_images):
    run = train_tiny_model(
        "recipe=tail", "train.epochs=1", "data.val_fraction=0.4", data=defect_images
    )
    new = run.threshold("new", label="dent", min_recall=0.8)
    val = new.metrics["thresholds"][0]["val"]
    assert (val["found"] + val["missed"], val["recall"] > 0.8) == (24, True)
    assert new.evaluate(defect_images)["per_class"] == new.metrics["test"]["per_class"]


def test_invalid_request_is_rejected_and_writes_nothing(
    base_run, train_tiny_model, image_directory
):
    rows = (f"{path},{n / 7}\n" for n, path in enumerate(image_directory.glob("train/*/*")))
    Path("numbers.csv").write_text("path,label\n" + "".join(rows))
    numbers, old = (
        train_tiny_model("recipe=probe", data="numbers.csv"),
        ROOT / "tests/runs/format_1",
    )
    for run, args, message in (
        (numbers.path, "label=value min_recall=0.9", "no recall or precision"),
        (old, "label=red min_recall=0.9", "training command again"),
        (base_run.path, "min_recall=0.9", "either label=NAME or other_than"),
        (base_run.path, "label=dent", "needs min_recall"),
        (base_run.path, "label=dent min_recall=1", "under 1"),
        (base_run.path, "label=dnet min_recall=0.9", 'Did you mean "dent"'),
    ):
        with pytest.raises(finetune.FinetuneError, match=message):
            run_cli("threshold", f"run={run}", *args.split(), "output=new")
    assert not Path("new").exists()
    for output in (base_run.path, numbers.path, image_directory):
        with pytest.raises(finetune.FinetuneError, match=r"inputs|not an earlier output"):
            base_run.threshold(output, label="dent", min_recall=0.9)


def test_the_scores_of_many_classes_are_stored_sparsely_and_keep_their_metrics():
    task, random = Multiclass(tuple(map(str, range(1000)))), np.random.default_rng(0)
    samples = [
        Sample(f"é{n}", "", split="test", target=ClassLabel(str(n)), digest=bytes([n % 256]))
        for n in range(300)
    ]
    outputs = task.apply_activation(3 * random.standard_normal((300, 1000), "f4"))
    scores = SplitScores(samples, outputs, np.arange(300), np.ones(300, bool), np.zeros(300, bool))
    write_scores(path := Path("scores.npz"), task, {"test": scores})
    read = read_scores(path, task)["test"]
    assert path.stat().st_size < 300 * 8 * MAX_STORED_OUTPUTS
    assert [p.name for p in read.samples] == [p.name for p in samples]
    assert read.compute_metrics(task) == scores.compute_metrics(task)
    assert read.outputs.sum(1) == pytest.approx(1, abs=1e-5)
