import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

import finetune
from finetune.data.index import Sample
from finetune.data.targets import ClassLabel
from finetune.evaluation.comparison import compare_runs, find_shared_outputs
from finetune.evaluation.pairing import Pairing
from finetune.tasks import Multiclass
from tests.helpers import CLASS_COLORS, ROOT, create_class_directories, run_cli


@pytest.fixture(scope="module")
def train_probe(tiny_model_overrides, tmp_path_factory):
    def fit_probe(data, *overrides):
        args = [*tiny_model_overrides[1:], "recipe=probe", *overrides]
        return finetune.train(data, "keras", args, output=tmp_path_factory.mktemp("run"))

    return fit_probe


@pytest.fixture(scope="module")
def clean_run(train_probe, image_directory):
    return train_probe(image_directory)


@pytest.fixture
def fixed_throughput(monkeypatch):
    """Skip the benchmark that every comparison runs. One test covers it."""
    monkeypatch.setattr("finetune.inference.throughput.measure_throughput", lambda *args: 1.0)


def write_table(directory, get_label, name):
    paths = sorted(directory.glob("*/*.png"))
    rows = (f"{path},{get_label(n, path.parent.name)}\n" for n, path in enumerate(paths))
    Path(name).write_text("path,label\n" + "".join(rows))
    return name


def test_a_run_is_no_different_from_itself(clean_run, capsys):
    run_cli("compare", f"run={clean_run.path}", f"against={clean_run.path}", "output=out.json")
    comparison = json.loads(Path("out.json").read_text())
    assert "No difference" in capsys.readouterr().out
    assert (comparison["verdict"], comparison["difference"], comparison["interval"]) == (
        "same",
        0,
        [0, 0],
    )
    assert (comparison["part"], comparison["photos"]) == ("test", 24)
    assert not comparison["changed_photos"] + comparison["changed_classes"]
    assert comparison["run"]["accuracy"] == clean_run.metrics["test"]["accuracy"]
    assert comparison["run"]["bytes"] == clean_run.directory.model.stat().st_size
    assert comparison["run"]["photos_per_second"] > 0


@pytest.mark.usefixtures("fixed_throughput")
def test_wrong_labels_are_worse_though_the_runs_disagree_on_the_labels(train_probe):
    directory, names = create_class_directories(Path("many").absolute(), 80), [*CLASS_COLORS]
    wrong = np.random.default_rng(0).permutation(240) < 72
    shifted = {name: names[n - 1] for n, name in enumerate(names)}
    noisy = train_probe(
        write_table(directory, lambda n, name: shifted[name] if wrong[n] else name, "noisy.csv")
    )
    good = train_probe(directory)
    comparison = noisy.compare(good)
    assert (comparison["verdict"], comparison["part"], comparison["photos"]) == (
        "worse",
        "held-out",
        168,
    )
    assert comparison["left_out"] == {"other_label": 72}
    assert "out-of-fold" in comparison["scored_on"]
    assert good.compare(noisy.path)["verdict"] == "better"


@pytest.mark.usefixtures("fixed_throughput")
def test_explicit_images_count_only_if_neither_run_trained_on_them_or_a_duplicate(
    clean_run, train_probe, image_directory
):
    more = create_class_directories(
        Path("more"), 12, seed=2, colors=CLASS_COLORS | {"grey": (120, 120, 120)}
    )
    other = train_probe(more)
    new_images = shutil.copytree(image_directory / "test", Path("new_images"))
    create_class_directories(new_images, 2, seed=3, colors={"grey": (120, 120, 120)})
    shutil.copy(image_directory / "train/red/red0_0.png", new_images / "red")
    Image.open(more / "blue/blue2_0.png").resize((96, 80)).save(
        new_images / "blue/copy.jpg", quality=95
    )
    comparison = clean_run.compare(other, new_images)
    assert comparison["left_out"] == {"learned_from": 2, "unshared_class": 2}
    assert (comparison["run"]["own_labels"], comparison["against"]["own_labels"]) == ([], ["grey"])
    assert comparison["against"]["accuracy"] == other.evaluate(image_directory)["accuracy"]
    assert comparison["run"]["accuracy"] == clean_run.metrics["test"]["accuracy"]
    pairs = zip(clean_run.predict(new_images), other.predict(new_images), strict=True)
    changed = {Path(a.path).name for a, b in pairs if a.label != b.label and "1_" in a.path}
    assert {Path(row["path"]).name for row in comparison["changed_photos"]} == changed
    assert other.compare(clean_run, new_images)["difference"] == -comparison["difference"]
    with pytest.raises(finetune.FinetuneError, match="trained one of these runs"):
        clean_run.compare(other, more)
    with pytest.raises(finetune.FinetuneError, match="no scores of the same images"):
        clean_run.compare(other)


@pytest.mark.usefixtures("fixed_throughput")
def test_a_run_of_format_1_is_compared_by_its_predictions_or_on_explicit_images(
    clean_run, image_directory
):
    old = finetune.load(ROOT / "tests/runs/format_1")
    for comparison in (old.compare(clean_run), old.compare(clean_run, image_directory)):
        assert comparison["photos"] == 24
        assert comparison["run"]["accuracy"] == old.metrics["test"]["accuracy"]
        assert comparison["run"]["loss"] == pytest.approx(old.metrics["test"]["loss"], abs=0.02)


@pytest.mark.usefixtures("fixed_throughput")
def test_tags_are_compared_on_those_that_both_have_and_numbers_by_their_error(
    train_probe, image_directory, clean_run
):
    directory, values = image_directory / "train", {"blue": 1.5, "green": 2.5, "red": 4.5}
    first = train_probe(
        write_table(directory, lambda n, name: f"{name};odd" if n % 2 else name, "a.csv")
    )
    second = train_probe(
        write_table(directory, lambda n, name: f"{name.upper()};a", "b.csv"), "task=multilabel"
    )
    comparison = first.compare(second)
    assert (comparison["metric"], comparison["photos"]) == ("mean_average_precision", 69)
    assert (comparison["run"]["own_labels"], comparison["against"]["own_labels"]) == (
        ["odd"],
        ["a"],
    )
    rows = first.metrics["val"]["per_class"]
    expected = np.mean([rows[name]["average_precision"] for name in CLASS_COLORS])
    assert comparison["run"]["mean_average_precision"] == pytest.approx(expected)
    new_images = write_table(
        image_directory / "test", lambda n, name: f"{name};a;odd", "new_images.csv"
    )
    assert second.compare(first, new_images)["photos"] == 24

    numbers = write_table(directory, lambda n, name: values[name], "c.csv")
    low_l2, high_l2 = (
        train_probe(numbers, "task=regression", f"probe.l2={l2}") for l2 in (0.1, 1000)
    )
    comparison = low_l2.compare(high_l2)
    gap = low_l2.metrics["val"]["mae"] - high_l2.metrics["val"]["mae"]
    assert (comparison["verdict"], comparison["metric"]) == ("better", "r2")
    assert comparison["differences"]["mae"]["difference"] == pytest.approx(gap)
    with pytest.raises(finetune.FinetuneError, match="Compare runs of one task"):
        low_l2.compare(clean_run)


def compare_simulated_runs(run, correct_masks, groups):
    """Compare two binary models. Each is correct where its row of `correct_masks` is True."""
    task = Multiclass(("a", "b"))
    mock_run = SimpleNamespace(**vars(run) | {"task": task})
    samples = [Sample(str(n), "", target=ClassLabel("a")) for n in range(len(groups))]
    outputs = [np.where(mask[:, None], [0.55, 0.45], [0.45, 0.55]) for mask in correct_masks]
    pairing = Pairing([samples, samples], outputs, groups, "test", "", {})
    return compare_runs(
        [mock_run, mock_run], find_shared_outputs([mock_run, mock_run]), pairing, lambda _: 1
    )


def test_false_positive_rate_is_low_even_for_grouped_images(clean_run):
    random, groups = np.random.default_rng(0), np.arange(100) // 5
    trials = [
        compare_simulated_runs(clean_run, (random.random((2, 20)) < 0.7)[:, groups], groups)
        for _ in range(100)
    ]
    assert sum(comparison["significant"] for comparison in trials) <= 9
    unequal = np.repeat(np.arange(32), [50, 50, *[1] * 30])
    two_groups_differ = compare_simulated_runs(
        clean_run, np.stack([unequal >= 0, unequal >= 2]), unequal
    )
    assert (two_groups_differ["groups"], two_groups_differ["significant"]) == (32, False)
    wrong_in = [
        compare_simulated_runs(clean_run, np.arange(200) >= np.c_[[0, n]], np.arange(200))
        for n in (4, 8)
    ]
    assert [comparison["verdict"] for comparison in wrong_in] == ["no clear difference", "better"]
