"""Measure how many injected label errors rank first in suspects.csv.

python scripts/benchmarks/suspects.py SOURCE... [key=value...]
"""

import csv
import random
import sys
import tempfile
from pathlib import Path

import finetune
from finetune._internal.console import log
from finetune._internal.files import open_text_output, write_csv
from finetune.api.job import read_labels
from finetune.cache.shards import Cache
from finetune.config.compose import load_config

NOISE_FRACTION = 0.05


def create_wrong_labels(source: str, settings: list[str]) -> dict[str, str]:
    """Map a fraction of the images outside the test split to a wrong label of the source."""
    config, generator = load_config(f"data.path={source}", *settings), random.Random(0)
    with Cache(config.cache) as cache:
        index = read_labels(config, cache)[1]
    samples = [sample for sample in index.samples if sample.label and sample.split != "test"]
    labels = sorted({str(sample.label) for sample in samples})
    return {
        sample.name: generator.choice([label for label in labels if label != sample.label])
        for sample in generator.sample(samples, round(NOISE_FRACTION * len(samples)))
    }


def main(args: list[str]) -> None:
    log.setLevel("ERROR")
    settings = [arg for arg in args if "=" in arg]
    for source in (arg for arg in args if "=" not in arg):
        swaps = create_wrong_labels(source, settings)
        with tempfile.TemporaryDirectory() as directory:
            with open_text_output(table := Path(directory, "swaps.csv")) as file:
                write_csv(file, [("path", "label"), *swaps.items()])
            overrides = [f"data.corrections={table}", *settings]
            run = finetune.train(source, overrides=overrides, output=Path(directory, "run"))
            with run.directory.label_issues.open(encoding="utf-8") as file:
                ranked = [row["path"] for row in csv.DictReader(file)]
            flagged_count = run.metrics["verdict"]["likely_wrong_labels"]
        wrong = swaps.keys() & set(ranked)
        recalls = [
            len(wrong & set(ranked[: multiple * len(wrong)])) / len(wrong) for multiple in (1, 2)
        ]
        print(
            f"{source}: of {len(wrong)} swaps, {recalls[0]:.0%} are in the first "
            f"{NOISE_FRACTION:.0%} and {recalls[1]:.0%} in the first {2 * NOISE_FRACTION:.0%}; "
            f"the verdict counts {flagged_count}"
        )


if __name__ == "__main__":
    main(sys.argv[1:])
