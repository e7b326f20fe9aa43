"""Importing TensorFlow takes several times as long as these commands do."""

import subprocess
import sys
from pathlib import Path

import keras
import numpy as np

import finetune

SCRIPT = """
import shlex, sys
from finetune.cli.main import dispatch_command
for command in sys.stdin:
    dispatch_command(shlex.split(command))
    assert not {"tensorflow", "keras"} & sys.modules.keys(), command
"""


def test_inspect_threshold_compare_and_models_import_no_tensorflow(default_run, image_directory):
    commands = [
        f"inspect data.path={image_directory} model=resnet18 model.size=32 augment.cutmix=1",
        f"threshold run={default_run.path} label=red min_recall=0.5 output=strict",
        f"compare run=strict against={default_run.path}",
        "models",
    ]
    result = subprocess.run(
        [sys.executable, "-c", SCRIPT], input="\n".join(commands), capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert Path("batch.png").exists()
    assert "images/s" in result.stdout and "blocks: stem layer1.0" in result.stdout

    strict = finetune.load("strict")
    weights = keras.saving.load_model(strict.directory.model).get_weights()
    differences = [*map(np.not_equal, weights, default_run.model.get_weights(), strict=True)]
    assert sum(map(np.sum, differences)) == differences[-1][strict.classes.index("red")] == 1
