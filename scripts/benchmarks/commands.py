"""Seconds and peak memory of every command, from the command line and from Python, by data size.

commands.py CLASS_DIRECTORIES [COUNT...]
"""

import shutil
import sys
from pathlib import Path

from measure import (
    FINETUNE,
    create_scratch_directory,
    generate_images,
    measure_process,
    print_table,
)

MODEL = ["model=mobilenet", "model.size=96"]
TRAIN = f"finetune.train('{{data}}', overrides={MODEL}, output='{{new}}')"
# A name, the command line's arguments, and the same job in Python where the API has it.
JOBS = [
    ("train, cold caches", [*MODEL, "data.path={data}", "hydra.run.dir={new}"], TRAIN),
    ("resume, finished", ["resume", "run={run}"], "finetune.load('{run}').metrics"),
    ("inspect", ["inspect", *MODEL, "data.path={data}", "output={new}.png"], None),
    (
        "predict",
        ["predict", "run={run}", "images={data}"],
        "finetune.load('{run}').predict('{data}')",
    ),
    (
        "evaluate",
        ["evaluate", "run={run}", "data.path={data}"],
        "finetune.load('{run}').evaluate('{data}')",
    ),
    (
        "embed",
        ["embed", *MODEL, "images={data}", "output={new}.h5"],
        f"finetune.embed('{{data}}', '{{new}}.h5', {MODEL})",
    ),
    (
        "export to ONNX",
        ["export", "run={run}", "format=onnx", "output={new}.onnx"],
        "finetune.load('{run}').export('onnx', '{new}.onnx')",
    ),
    (
        "threshold",
        ["threshold", "run={run}", "label={label}", "min_recall=0.3", "output={new}"],
        "finetune.load('{run}').threshold('{new}', label='{label}', min_recall=0.3)",
    ),
    (
        "compare",
        ["compare", "run={run}", "against={run}"],
        "finetune.load('{run}').compare('{run}')",
    ),
    (
        "explain, 20 images",
        ["explain", "run={run}", "images={subset}", "output={new}"],
        "finetune.load('{run}').explain('{subset}', '{new}')",
    ),
    ("convert", ["convert", MODEL[0], "output={new}.keras"], "finetune.backbone('mobilenet')"),
    ("models", ["models"], None),
    ("cache", ["cache"], None),
    ("--help", ["--help"], None),
]


def measure_jobs(data: Path, work: Path, python: bool) -> list[str]:
    shutil.rmtree(work / "cache", ignore_errors=True)
    cells, stem = [], work / f"{data.name}-{python}"
    for index, (job, args, code) in enumerate(JOBS):
        command = (
            [sys.executable, "-c", f"import finetune; {code}"] if python else [*FINETUNE, *args]
        )
        if python and not code:
            cells.append("")
            continue
        names = {"data": data, "run": f"{stem}-0", "new": f"{stem}-{index}"}
        names |= {"label": min(data.iterdir()).name, "subset": work / "subset"}
        measurement = measure_process(*(arg.format(**names) for arg in command))
        cells.append(f"{measurement.seconds:.1f} s, {measurement.peak_mb / 1000:.2f} GB")
        print(f"{stem.name} {job}: {cells[-1]}", file=sys.stderr)
    return cells


def main() -> None:
    columns = {}
    with create_scratch_directory() as work:
        generate_images(Path(sys.argv[1]), 20, Path(work, "subset"), (213, 160))
        for count in map(int, sys.argv[2:] or ["20", "20000"]):
            data = generate_images(Path(sys.argv[1]), count, Path(work, str(count)), (213, 160))
            for python in (False, True):
                name = f"{count:,}{', Python' if python else ''}"
                columns[name] = measure_jobs(data, Path(work), python)
    print_table(
        ["images", *columns], [*zip([job[0] for job in JOBS], *columns.values(), strict=True)]
    )


if __name__ == "__main__":
    main()
