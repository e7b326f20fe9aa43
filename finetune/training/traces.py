"""Reading a profiler trace back, and describing the run's bottleneck."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

from finetune._internal.tensorflow_setup import silence_native_stderr
from finetune.training.profiling import Profiler, StepTimer

_INPUT_BOUND_FRACTION = 0.2  # of step time
_INPUT_OPERATIONS = ("Iterator", "Dataset", "PyFunc", "Optional", "IDLE", "_Send", "_Recv")


def summarize_profiles(profiler: Profiler, is_decoding_uncached: bool) -> list[str]:
    """Return one paragraph for each traced loop."""
    return [
        _summarize_profile(name, timer, is_decoding_uncached)
        for name, timer in profiler.timers.items()
        if timer.image_count and any(timer.directory.rglob("*.xplane.pb"))
    ]


def read_step_times(directory: Path) -> list[float]:
    """Return each traced step's milliseconds, as TensorBoard's Profile tab shows them."""
    tables = _read_tables(directory, "input_pipeline_analyzer")
    return [row["stepTimeMs"] for table in tables for row in table if "stepnum" in row]


def _read_tables(directory: Path, tool: str) -> list[list[dict[str, Any]]]:
    """Run one of the Profile tab's tools on the newest trace, and return its tables of rows."""
    from xprof.convert.raw_to_tool_data import xspace_to_tool_data

    def parse_row(columns: list[Any], cells: list[Any]) -> dict[str, Any]:
        return {c["id"]: cell and cell.get("v") for c, cell in zip(columns, cells, strict=False)}

    trace = max(directory.rglob("*.xplane.pb"))
    with silence_native_stderr():
        data, _ = xspace_to_tool_data([str(trace)], tool, {"use_saved_result": False})
    tables = json.loads(data or "[]")
    return [[parse_row(t["cols"], row["c"]) for row in t.get("rows", [])] for t in tables]


def _summarize_profile(name: str, timer: StepTimer, is_decoding_uncached: bool) -> str:
    wait, times = timer.input_wait_seconds / timer.seconds, read_step_times(timer.directory)
    bound = "input-bound" if wait >= _INPUT_BOUND_FRACTION else "compute-bound"
    step_time = f"{sum(times) / len(times):.0f} ms" if times else "too few to time"
    host, device = Counter[str](), Counter[str]()
    for row in _read_tables(timer.directory, "framework_op_stats")[0]:
        if not any(operation in row["type"] for operation in _INPUT_OPERATIONS):
            counter = host if row["host_or_device"] == "Host" else device
            counter[row["type"]] += row["total_self_time"]
    lines = [
        f"{name} is {bound}: {wait:.1%} of step time waits for input and {1 - wait:.1%} computes "
        f"({timer.image_count / timer.seconds:.0f} images per second; traced steps: {step_time}).",
        f"Costliest operations: {_format_operations(device or host)}.",
    ]
    if device and host:
        lines.append(f"On the host though a device is in use: {_format_operations(host)}.")
    if bound == "input-bound" and is_decoding_uncached:
        remedy = "a higher cache.max_gb, so that images are decoded once"
    elif bound == "input-bound":
        remedy = "cache.dir on a fast local disk"
    elif name == "features":
        remedy = "a smaller model.size, since the computation grows with its square"
    elif device:
        remedy = "a larger train.batch_size, to keep the device busy"
    else:
        remedy = "a later train.freeze, so that fewer blocks are trained"
    return "\n  ".join([*lines, f"Most likely to help: {remedy}."])


def _format_operations(times: Counter[str]) -> str:
    total = times.total() or 1
    return ", ".join(f"{op} {time / total:.0%}" for op, time in times.most_common(3)) or "none seen"
