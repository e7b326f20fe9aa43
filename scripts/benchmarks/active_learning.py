"""Simulates labeling in the report's order, beside labeling at random.

    active_learning.py DATASET... [--seeds 0 1 2]

DATASET holds train/ and test/ class directories. Each simulation starts from 5 labels per class,
and reveals the labels of the report's first 20 unlabeled images in each round. It prints the mean
test accuracy by the number of labels.
"""

import argparse
import json
import logging
import random
from collections import defaultdict
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory

from bs4 import BeautifulSoup
from measure import create_scratch_directory, print_table

import finetune
from finetune._internal.console import log
from finetune._internal.files import open_text_output, write_csv

INITIAL_LABELS_PER_CLASS, LABELS_PER_ROUND, MAX_LABELS, RANDOM_DRAWS = 5, 20, 300, 3


def run_round(dataset: Path, labeled: set[Path], work: Path) -> tuple[float, list[Path]]:
    """Return the test accuracy with only the labels of `labeled`, and the suggested images."""
    rows = [
        (path, path.parent.name if split == "test" or path in labeled else "", split)
        for split in ("train", "test")
        for path in sorted(dataset.glob(f"{split}/*/*.jpg"))
    ]
    with open_text_output(table := work / "labels.csv") as file:
        write_csv(file, [("path", "label", "split"), *rows])
    with TemporaryDirectory() as output:
        run = finetune.train(table, output=output)
        data = BeautifulSoup(run.directory.report.read_bytes(), "html.parser").select_one("#data")
        entries = json.loads(str(data and data.string))["suspects"]
        test = run.metrics["test"].get("with_overlap", run.metrics["test"])
    return test["accuracy"], [Path(entry["path"]) for entry in entries if entry["label"] is None]


def simulate_labeling(dataset: Path, seeds: list[int], work: Path) -> None:
    paths, suggested, baseline = sorted(dataset.glob("train/*/*.jpg")), defaultdict(list), []
    for generator in map(random.Random, seeds):
        initial = {
            path
            for directory in sorted(dataset.glob("train/*/"))
            for path in generator.sample(sorted(directory.glob("*.jpg")), INITIAL_LABELS_PER_CLASS)
        }
        others, labeled = [path for path in paths if path not in initial], set(initial)
        for _ in range(RANDOM_DRAWS):
            drawn = generator.sample(others, MAX_LABELS - len(initial))
            baseline.append(run_round(dataset, {*initial, *drawn}, work)[0])
        while len(labeled) <= MAX_LABELS:
            accuracy, queries = run_round(dataset, labeled, work)
            suggested[len(labeled)].append(accuracy)
            labeled.update(queries[:LABELS_PER_ROUND])
    print(f"{dataset.name}: {MAX_LABELS} random labels give {mean(baseline):.3f}")
    print_table(["labels", *suggested], [["", *(f"{mean(x):.3f}" for x in suggested.values())]])


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("datasets", type=Path, nargs="+")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    args = parser.parse_args()
    log.setLevel(logging.ERROR)
    for dataset in args.datasets:
        with create_scratch_directory() as work:
            simulate_labeling(dataset.absolute(), args.seeds, Path(work))


if __name__ == "__main__":
    main()
