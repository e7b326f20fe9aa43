"""ONNX Runtime, with warnings and telemetry disabled."""

from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from finetune._internal.parallel import count_cores
from finetune._internal.tensorflow_setup import set_default_environment

_NO_TELEMETRY = {"ORT_DISABLE_TELEMETRY": "1"}


def import_onnxruntime(module: str = "onnxruntime") -> ModuleType:
    with set_default_environment(_NO_TELEMETRY):
        return import_module(module)


def create_onnx_session(
    model: Path | bytes, threads: int = 0, approximates_gelu: bool = False
) -> Any:
    """Create a CPU inference session. `threads=0` uses every available core."""
    runtime = import_onnxruntime()
    options = runtime.SessionOptions()
    # Spinning threads would take the cores from the decoder.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry(
        "optimization.enable_gelu_approximation", f"{approximates_gelu:d}"
    )
    options.log_severity_level, options.intra_op_num_threads = 3, threads or count_cores()
    with set_default_environment(_NO_TELEMETRY):
        return runtime.InferenceSession(model, options, ["CPUExecutionProvider"])
