import os
import subprocess
import sys

import pytest

from finetune._internal.tensorflow_setup import load_tensorflow


@pytest.mark.parametrize(("explicit", "expected"), [(None, "true"), ("false", "false")])
def test_gpu_memory_growth_stays_on_after_loading_unless_the_user_disables_it(
    explicit, expected, monkeypatch
):
    monkeypatch.setattr(os, "environ", {"TF_FORCE_GPU_ALLOW_GROWTH": explicit} if explicit else {})
    load_tensorflow()
    assert os.environ["TF_FORCE_GPU_ALLOW_GROWTH"] == expected


def test_the_command_line_configures_openblas_before_it_imports_numpy():
    code = """
import os, sys
from finetune.cli.main import dispatch_command

def print_timeout(event, args):
    if event == "import" and args[0] == "numpy":
        print("timeout:", os.environ.get("OPENBLAS_THREAD_TIMEOUT"))

os.environ.pop("OPENBLAS_THREAD_TIMEOUT", None)
sys.addaudithook(print_timeout)
dispatch_command(["cache"])
import numpy
"""
    assert "timeout: 16" in subprocess.check_output([sys.executable, "-c", code], text=True)
