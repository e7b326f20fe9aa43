"""The images per second of peer.py's loops, after warm-up. It prints one line of JSON.

    throughput_peer.py loader|features|training CLASS_DIRECTORIES [--steps 100] [--batch-size 32]

`loader` is the training DataLoader alone, with a worker on every core.
"""

import argparse
import json
import time
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import peer
import timm
import torch

WARM_UP_STEPS = 5


def read_clock() -> float:
    if peer.HAS_CUDA:
        torch.cuda.synchronize()
    return time.perf_counter()


def time_batches(loader: Any, results: dict[str, float]) -> Iterator[Any]:
    """Yield the batches of `loader`, and then add the measurements to `results`."""
    batches, wait_seconds, step_count = iter(loader), 0.0, len(loader) - WARM_UP_STEPS
    yield from islice(batches, WARM_UP_STEPS)
    start_time = read_clock()
    for _ in range(step_count):
        request_time = time.perf_counter()
        batch = next(batches)
        wait_seconds += time.perf_counter() - request_time
        yield batch
    seconds = read_clock() - start_time
    results["images_per_second"] = step_count * loader.batch_size / seconds
    results["input_wait"] = wait_seconds / seconds


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("loop", choices=("loader", "features", "training"))
    parser.add_argument("directory", type=Path)
    parser.add_argument("--model", default="resnet18")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--lr", type=float, default=3e-4)
    parser.add_argument("--fp32", action="store_true", help="for a CPU that lacks bfloat16")
    args = parser.parse_args()
    args.fp32 &= not peer.HAS_CUDA
    classes, step_count = sorted(args.directory.glob("*/")), WARM_UP_STEPS + args.steps
    rows = [(path, label) for label, name in enumerate(classes) for path in name.iterdir()]
    rows = [*islice(cycle(rows), step_count * args.batch_size)]
    # Speed does not depend on the weights, so none are downloaded.
    model = peer.move_to_device(timm.create_model(args.model, num_classes=len(classes)))
    worker_count = (peer.CORE_COUNT or 1) if args.loop == "loader" else peer.WORKER_COUNT
    loader = peer.create_loader(model, rows, args.loop != "features", args.batch_size, worker_count)
    results: dict[str, float] = {}
    batches = time_batches(loader, results)
    if args.loop == "training":
        peer.run_training_steps(model, "classes", batches, step_count, args)
    else:
        with torch.inference_mode():
            for images, _ in batches:
                if args.loop == "features":
                    peer.compute_outputs(model.eval(), images, args.fp32)
    print(json.dumps(results))


if __name__ == "__main__":
    main()
