"""The time of a further trial on a warm cache, and whether memory grows with the trials.

sweeps.py DATASET [all]

Without `all`, only the linear probe is swept. Times are in seconds.
"""

import sys
import time
from pathlib import Path

import numpy as np
from measure import FINETUNE, create_scratch_directory, measure_process, print_table

import finetune


def main() -> None:
    with create_scratch_directory() as work:

        def run_sweep(name: str, key: str, values: np.ndarray, *settings: str) -> tuple[str, ...]:
            swept = f"{key}={','.join(f'{value:.3g}' for value in values)}"
            paths = (f"data.path={sys.argv[1]}", f"hydra.sweep.dir={work}/{name}")
            start = time.time()
            measure_process(*FINETUNE, "-m", *paths, swept, *settings)
            first_seconds = Path(work, name, "0", "metrics.json").stat().st_mtime - start
            runs = [finetune.load(Path(work, name, str(n))) for n in (1, len(values) - 1)]
            first, last = (run.directory.metrics.stat().st_mtime for run in runs)
            peaks = (str(run.metrics["timings"]["peak_memory_mb"]["host"]) for run in runs)
            return name, f"{first_seconds:.1f}", f"{(last - first) / (len(values) - 2):.1f}", *peaks

        rows = [run_sweep("default", "probe.l2", np.geomspace(0.01, 1, 6))]
        if sys.argv[2:] == ["all"]:
            rows += [run_sweep("tail", "train.lr", np.geomspace(5e-5, 1e-3, 4), "model=resnet18")]
    print_table(("sweep", "first trial", "a further trial", "peak MB, second", "and last"), rows)


if __name__ == "__main__":
    main()
