"""Accuracy, time and memory of finetune and its peers, as whole processes, one after the other.

    time_to_accuracy.py SOURCE... --peer-python PYTHON --run "timm --epochs 5" --run finetune \\
        --run "finetune preset=best" --run "frozen --model convnext_tiny.fb_in22k_ft_in1k"

Each SOURCE is one that peer.py takes. Weights must be on disk; finetune's caches start empty.
`--run "script FILE ARGS"` runs another peer, such as one for a dense task, with SOURCE as its last
argument. The last number on its last line of JSON is its metric.
Ratios are against the first run that is named.
"""

import argparse
import json
import shlex
from itertools import product
from pathlib import Path
from statistics import mean
from typing import Any

from measure import FINETUNE, create_scratch_directory, has_bfloat16, measure_process, print_table

Row = dict[str, Any]


def measure_run(run: str, dataset: Path, seed: int, args: argparse.Namespace) -> Row:
    tool, *options = shlex.split(run)
    with create_scratch_directory() as directory:
        if tool == "finetune":
            settings = (f"data.path={dataset}", f"seed={seed}", f"hydra.run.dir={directory}")
            measurement = measure_process(*FINETUNE, *options, *settings)
            metrics = json.loads(Path(directory, "metrics.json").read_text())
            # The peers are scored on every test image, duplicates of training images included.
            tested = metrics["test"].get("with_overlap", metrics["test"])
            test, val = (next(iter(split.values())) for split in (tested, metrics["val"]))
            expected = json.loads(Path(directory, "plan.json").read_text())["expected_seconds"]
            details = {"val": val, "expected": expected, "kept": metrics["kept"]["stage"]}
            details |= {"phases": metrics["timings"]["seconds"]}
            details |= {key: v for key, v in tested.items() if isinstance(v, float)}
        elif tool == "script":
            measurement = measure_process(args.peer_python, *options, dataset)
            test, details = [*json.loads(measurement.output.splitlines()[-1]).values()][-1], {}
        else:
            options += ["--seed", str(seed), *([] if has_bfloat16() else ["--fp32"])]
            peer = Path(__file__).with_name("peer.py")
            measurement = measure_process(args.peer_python, peer, tool, dataset, *options)
            test, details = json.loads(measurement.output.splitlines()[-1])["figure"], {}
    results = {"figure": test, "seconds": measurement.seconds, "peak_mb": measurement.peak_mb}
    return {"run": run, "dataset": get_source_name(dataset), "seed": seed, **results, **details}


def get_source_name(source: Path) -> str:
    return source.name if source.is_dir() else f"{source.parent.name}/{source.name}"


def compute_means(rows: list[Row], run: str, names: list[str], key: str) -> list[float]:
    return [mean(r[key] for r in rows if (r["run"], r["dataset"]) == (run, name)) for name in names]


def print_summary(rows: list[Row], runs: list[str], names: list[str]) -> None:
    table = []
    for run in runs:
        accuracies = compute_means(rows, run, names, "figure")
        (seconds, peak), (first_seconds, first_peak) = (
            (
                sum(compute_means(rows, r, names, "seconds")),
                max(compute_means(rows, r, names, "peak_mb")),
            )
            for r in (run, runs[0])
        )
        cells = [f"{value:.3f}" for value in (*accuracies, mean(accuracies))]
        cells += [f"{seconds:.0f} ({seconds / first_seconds:.2f})"]
        cells += [f"{peak / 1000:.2f} ({peak / first_peak:.2f})"]
        table.append([run, len({row["seed"] for row in rows if row["run"] == run}), *cells])
    print_table(["run", "seeds", *names, "mean", "seconds (ratio)", "GB (ratio)"], table)


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("datasets", type=Path, nargs="+")
    parser.add_argument("--run", action="append", required=True)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--peer-python", help="a Python that has what peer.py needs")
    parser.add_argument("--log", type=Path, help="keeps each result, and skips those that it has")
    args = parser.parse_args()
    logged = args.log.read_text().splitlines() if args.log and args.log.exists() else []
    rows = [json.loads(line) for line in logged]
    for seed, dataset, run in product(args.seeds, args.datasets, args.run):
        if (run, get_source_name(dataset), seed) not in {
            (r["run"], r["dataset"], r["seed"]) for r in rows
        }:
            rows.append(measure_run(run, dataset, seed, args))
            print(json.dumps(rows[-1]), flush=True)
            if args.log:
                args.log.write_text("".join(json.dumps(row) + "\n" for row in rows))
    names = [get_source_name(dataset) for dataset in args.datasets]
    print_summary(rows, args.run, names)


if __name__ == "__main__":
    main()
