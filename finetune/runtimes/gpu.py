"""The properties of the GPU that TensorFlow computes on."""

import re
import shutil
import subprocess
from functools import cache

import psutil
import tensorflow as tf


def find_gpu() -> str | None:
    """Return the name of the first GPU, which is TensorFlow's default device."""
    return next((device.name for device in tf.config.list_logical_devices("GPU")), None)


def supports_xla() -> bool:
    return not (psutil.MACOS and find_gpu())


@cache
def read_gpu_memory() -> int:
    """Return the bytes of the smallest NVIDIA GPU, or 0. TensorFlow has no public API for it."""
    if not (program := shutil.which("nvidia-smi")):
        return 0
    command = [program, "--query-gpu=memory.total", "--format=csv,noheader"]
    output = subprocess.run(command, capture_output=True, text=True, check=False).stdout
    return min(map(int, re.findall(r"(\d+) MiB", output)), default=0) << 20
