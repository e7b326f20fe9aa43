import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import finetune
from finetune.heads.base import FeatureBlock, FeatureSet
from finetune.heads.ood import OODHead
from finetune.tasks import Multiclass
from tests.helpers import ROOT, read_csv_rows, run_cli, save_image


def create_striped_image(seed):
    rows = np.random.default_rng(seed).integers(0, 2, (10, 1, 1)) * np.array([255, 255, 0])
    return Image.fromarray(rows.astype(np.uint8)).resize((48, 40), Image.Resampling.NEAREST)


@pytest.mark.parametrize("recipe", [["recipe=probe"], ["recipe=full", "train.epochs=1"]])
def test_out_of_distribution_images_are_flagged(train_tiny_model, image_directory, recipe):
    run = train_tiny_model(*recipe)
    assert sum(prediction.unfamiliar for prediction in run.predict(image_directory / "test")) <= 3
    for seed in range(4):
        save_image(create_striped_image(seed), Path(f"new/{seed}.png"))
    Path("new/2.png").write_text("broken")
    for output in ("out.csv", "out.jsonl"):
        run_cli("predict", f"run={run.path}", "images=new", f"output={output}")
    rows = read_csv_rows("out.csv")
    assert list(rows[0]) == ["path", "label", "confidence", "error", "unfamiliar"]
    assert [row["unfamiliar"] for row in rows] == ["true", "true", "", "true"]
    lines = Path("out.jsonl").read_text().splitlines()
    assert [json.loads(line)["unfamiliar"] for line in lines] == [True, True, None, True]


def test_a_format_1_run_leaves_the_column_blank(image_directory):
    run = ROOT / "tests/runs/format_1"
    run_cli("predict", f"run={run}", f"images={image_directory}/test", "output=out.csv")
    assert {row["unfamiliar"] for row in read_csv_rows("out.csv")} == {""}
    assert finetune.load(run).predict(create_striped_image(0))[0].unfamiliar is None


@pytest.mark.parametrize(("count", "repeats"), [(60, 1), (400, 1), (100, 5)])
def test_the_false_positive_rate_is_low_with_and_without_duplicates(count, repeats):
    random = np.random.default_rng(0)
    rows = random.standard_normal((count + 1000, 40), "f4") @ random.random((40, 3000), "f4")
    rows += random.standard_normal(rows.shape, "f4")
    training_rows, groups = (
        np.repeat(rows[:count], repeats, 0),
        np.repeat(np.arange(count), repeats),
    )
    blocks = [FeatureBlock("all", [1000, 2000], 1)]
    features = FeatureSet(training_rows.__getitem__, blocks, groups % 2, groups % 2, groups)
    head = OODHead.fit(features, Multiclass(("a", "b"))).head
    assert (head.predict(rows[count:]) > 1).mean() < 0.07
    assert (head.predict(random.permuted(rows[count:], axis=1)) > 1).mean() > 0.9
