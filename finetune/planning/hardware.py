"""Detects the hardware properties that a plan depends on."""

import os
import shutil
import sys
import timeit
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import psutil

from finetune._internal.console import log_warning
from finetune._internal.onnx_runtime import create_onnx_session
from finetune._internal.parallel import count_cores
from finetune._internal.tensorflow_setup import load_tensorflow
from finetune.errors import FinetuneError, get_install_hint

REFERENCE_SPEED = 200.0  # billions of float32 multiply-adds per second
# The ONNX model y = MatMul(x, x). Importing onnx to build it would take up to a second.
_MATMUL_MODEL = bytes.fromhex(
    "08083a460a130a01780a017812017922064d61744d756c3a001201675a150a017812100a0e080112"
    "0a0a0312014e0a0312014e62150a017912100a0e0801120a0a0312014e0a0312014e42040a001011"
)


@dataclass(frozen=True)
class Hardware:
    gpu_count: int = 0
    has_bfloat16: bool = False  # The CPU supports it, and TensorFlow may use it.
    memory: float = 16e9  # bytes
    get_cpu_speed: Callable[[], float] = lambda: REFERENCE_SPEED  # Lazy: it runs a benchmark.

    def resolve_precision(self, setting: str, supports_half_precision: bool) -> str:
        """Return a backbone's compute dtype for the `precision` setting."""
        if setting == "int8":
            raise FinetuneError(
                "precision=int8 is for export. precision=auto uses int8 wherever it is safe."
            )
        if setting != "auto":
            return setting
        if supports_half_precision and self.gpu_count:
            return "float16"
        return "bfloat16" if supports_half_precision and self.has_bfloat16 else "float32"


@cache
def detect_hardware() -> Hardware:
    return Hardware(_count_gpus(), _has_bfloat16(), _get_memory_limit(), _measure_cpu_speed)


def _count_gpus() -> int:
    """Ask TensorFlow for its usable GPUs, but import it only if the machine may have one."""
    has_driver = shutil.which("nvidia-smi") and os.getenv("CUDA_VISIBLE_DEVICES") not in ("", "-1")
    if not has_driver and not psutil.MACOS and "tensorflow" not in sys.modules:
        return 0
    load_tensorflow()
    count = len(sys.modules["tensorflow"].config.get_visible_devices("GPU"))
    if has_driver and not count:
        log_warning(
            "this machine has an NVIDIA driver, but TensorFlow sees no GPU and will use the CPU.\n"
            f"Linux and WSL2 need the gpu extra. {get_install_hint('gpu')}"
        )
    return count


def _has_bfloat16() -> bool:
    max_isa = os.getenv("ONEDNN_MAX_CPU_ISA", "ALL").upper()
    is_allowed = any(name in max_isa for name in ("ALL", "DEFAULT", "BF16", "FP16", "AMX", "AVX10"))
    if is_allowed and os.getenv("TF_ENABLE_ONEDNN_OPTS") != "0":
        with suppress(OSError), Path("/proc/cpuinfo").open() as info:
            flags = next((line for line in info if line.startswith("flags")), "").split()
            return bool({"avx512_bf16", "amx_bf16"} & {*flags})
    return False


def _get_memory_limit() -> float:
    """Return the physical memory in bytes, or the container's limit if that is lower."""
    physical = psutil.virtual_memory().total
    with suppress(OSError, ValueError):
        return min(physical, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return physical


@cache
def _measure_cpu_speed() -> float:
    """Time a matmul in ONNX Runtime on each core. NumPy's BLAS may use half of the vector width."""
    session, matrix = create_onnx_session(_MATMUL_MODEL, 1), np.ones((512, 512), np.float32)

    def measure_core(_: int) -> float:
        timings = timeit.repeat(lambda: session.run(None, {"x": matrix}), number=1, repeat=21)
        return len(matrix) ** 3 / float(np.quantile(timings, 0.25)) / 1e9

    with ThreadPoolExecutor(count_cores()) as pool:
        return sum(pool.map(measure_core, range(count_cores())))
