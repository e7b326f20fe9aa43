"""A truncated file in a run directory gives an error that names it, never a traceback."""

import shutil
from pathlib import Path

import pytest

import finetune
from finetune import FinetuneError
from tests.helpers import run_cli


def resume_run(images):
    run_cli("resume", "run=run")


def evaluate_run(images):
    finetune.load("run").evaluate(images)


def predict_images(images):
    finetune.load("run").predict(images)


def set_threshold(images):
    finetune.load("run").threshold("strict", label="red", min_recall=0.8)


def read_config(images):
    finetune.load("run").directory.read_config()


def read_split(images):
    finetune.load("run").directory.read_splits()


READERS = {
    "metrics.json": resume_run,
    "model.json": predict_images,
    "model.keras": predict_images,
    "unfamiliar.npz": predict_images,
    "learned.npz": evaluate_run,
    "scores.npz": set_threshold,
    "plan.json": set_threshold,
    "config.yaml": read_config,
    "split.csv": read_split,
}


@pytest.mark.parametrize("fraction", [0, 0.5])
@pytest.mark.parametrize("name", READERS)
def test_a_truncated_file_is_named(name, fraction, image_directory):
    path = shutil.copytree(Path(__file__).with_name("format_2"), Path("run")) / name
    content = path.read_bytes()
    path.write_bytes(content[: int(fraction * len(content))])
    with pytest.raises(FinetuneError, match=name):
        READERS[name](image_directory / "test")
