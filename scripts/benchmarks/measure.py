"""Utilities of the benchmarks: timing a whole process, generating images, printing a table."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

FINETUNE = (sys.executable, "-m", "finetune")


class Measurement(NamedTuple):
    seconds: float
    peak_mb: float  # of the largest process, so a peer's loader workers go uncounted
    output: str


def measure_process(*command: object) -> Measurement:
    # A child starts with its parent's peak memory, so a small launcher process starts it.
    launcher = (
        "import os, subprocess, sys; _, status, used = os.wait4(subprocess.Popen(sys.argv[1:]).pid,"
        " 0); print(used.ru_maxrss); sys.exit(bool(status))"
    )
    with tempfile.TemporaryFile("w+") as errors:
        start, args = time.perf_counter(), [sys.executable, "-Sc", launcher, *command]
        process = subprocess.run(
            [*map(str, args)], stdout=subprocess.PIPE, stderr=errors, text=True
        )
        seconds = time.perf_counter() - start
        if process.returncode:
            errors.seek(0)
            sys.exit(f"{command} failed:\n{errors.read()[-3000:]}")
    *lines, peak = process.stdout.splitlines()
    return Measurement(
        seconds, int(peak) / (1e6 if sys.platform == "darwin" else 1e3), "\n".join(lines)
    )


def has_bfloat16() -> bool:
    info = Path("/proc/cpuinfo")
    return info.exists() and any(flag in info.read_text() for flag in ("avx512_bf16", "amx_bf16"))


def generate_images(
    images: Path, count: int, directory: Path, size: tuple[int, int] = (427, 320)
) -> Path:
    """Write `count` JPEGs in class directories. They are mosaics of four, and not duplicates."""
    classes, random = sorted(images.glob("*/")), np.random.default_rng(0)
    width, height = (-(-length // 2) for length in size)
    for first, source in enumerate(classes):
        (target := directory / source.name).mkdir(parents=True, exist_ok=True)
        files = sorted(source.glob("*.jpg"))[: 4 * count // len(classes) + 4]
        tiles = [np.asarray(Image.open(f).convert("RGB").resize((width, height))) for f in files]
        for index in range(first, count, len(classes)):
            a, b, c, d = (tiles[n] for n in random.integers(len(tiles), size=4))
            mosaic = np.vstack([np.hstack([a, b]), np.hstack([c, d])])[: size[1], : size[0]]
            Image.fromarray(mosaic).save(target / f"{index}.jpg", quality=90)
    return directory


def print_table(header: Sequence[object], rows: Sequence[Sequence[object]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(map(str, row)), "|", flush=True)


def create_scratch_directory() -> tempfile.TemporaryDirectory[str]:
    """A directory that is also the cache, so that a benchmark starts cold and leaves nothing."""
    directory = tempfile.TemporaryDirectory()
    os.environ["FINETUNE_CACHE"] = str(Path(directory.name, "cache"))
    return directory
