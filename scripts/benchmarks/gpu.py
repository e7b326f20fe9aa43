"""Images per second and input wait in feature extraction and fine-tuning, beside timm.

    gpu.py CLASS_DIRECTORIES [--peer-python PYTHON] [--steps 3000] [--batch-size 64] [SETTING...]

Both train every layer of ResNet-18 on generated JPEGs at 224 pixels. finetune reads its image
cache, and timm decodes the files. The rates exclude warm-up.
Each SETTING is passed to finetune, such as precision=bfloat16. On a CPU, use --steps 5.
"""

import argparse
import json
import math
from pathlib import Path
from typing import Any

from measure import (
    FINETUNE,
    create_scratch_directory,
    generate_images,
    has_bfloat16,
    measure_process,
    print_table,
)

LOOPS = ("features", "training")
MAX_IMAGES, MAX_PEER_STEPS, VAL_FRACTION = 8192, 300, 0.05


def measure_finetune(images: Path, epoch_count: int, args: argparse.Namespace) -> list[list[Any]]:
    run = images.with_name("run")
    defaults = {
        "model": args.model,
        "recipe": "full",
        "model.size": 224,
        "model.view_scale": 1,
        "data.path": images,
        "data.group": "none",
        "data.val_fraction": VAL_FRACTION,
        "data.test_fraction": 0,
        "train.epochs": epoch_count,
        "train.batch_size": args.batch_size,
        "hydra.run.dir": run,
    }
    settings = defaults | dict(setting.split("=", 1) for setting in args.settings)
    process = measure_process(*FINETUNE, *(f"{key}={value}" for key, value in settings.items()))
    timings = json.loads((run / "metrics.json").read_text())["timings"]
    print(f"finetune took {process.seconds:.0f} s: {json.dumps(timings)}")
    rates, waits = timings["images_per_second"], timings["input_wait"]
    return [["finetune", name, rates[name], waits[name]] for name in rates]


def measure_peer(loop: str, images: Path, args: argparse.Namespace) -> dict[str, float]:
    """Return the results of throughput_peer.py."""
    options = ["--model", args.model, "--batch-size", args.batch_size]
    options += ["--steps", min(args.steps, MAX_PEER_STEPS), *([] if has_bfloat16() else ["--fp32"])]
    script = Path(__file__).with_name("throughput_peer.py")
    process = measure_process(args.peer_python, script, loop, images, *options)
    return json.loads(process.output.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("settings", nargs="*")
    parser.add_argument("--peer-python", help="a Python that has what peer.py needs")
    parser.add_argument("--model", default="resnet18", choices=("resnet18", "resnet50"))
    parser.add_argument("--steps", type=int, default=3000, help="at least this many train")
    parser.add_argument("--batch-size", type=int, default=64)
    args = parser.parse_intermixed_args()
    steps_per_epoch = min(args.steps, max(1, MAX_IMAGES // args.batch_size))
    image_count = math.ceil(steps_per_epoch * args.batch_size / (1 - VAL_FRACTION))
    with create_scratch_directory() as directory:
        images = generate_images(args.source, image_count, Path(directory, "images"))
        rows = measure_finetune(images, math.ceil(args.steps / steps_per_epoch), args)
        for loop in LOOPS if args.peer_python else ():
            results = measure_peer(loop, images, args)
            rows.append(["timm", loop, results["images_per_second"], results["input_wait"]])
    cells = [(tool, loop, f"{rate:,.0f}", f"{wait:.1%}") for tool, loop, rate, wait in rows]
    print_table(("tool", "loop", "images per second", "input wait"), cells)


if __name__ == "__main__":
    main()
