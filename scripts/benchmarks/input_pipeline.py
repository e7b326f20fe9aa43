"""The host side of the input pipeline beside timm's DataLoader, and the decoder beside Pillow.

    input_pipeline.py CLASS_DIRECTORIES --peer-python PYTHON

The batches have 32 training images of 224 pixels, and each pipeline may use every core. For a GPU
the host reads crops from the image cache; for a CPU it also resizes, flips and color-jitters them.
"""

import argparse
import json
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from measure import create_scratch_directory, generate_images, measure_process, print_table
from PIL import Image

from finetune._internal.parallel import map_in_parallel
from finetune._internal.tensorflow_setup import claim_process, load_tensorflow
from finetune.cache.shards import Cache
from finetune.config.schema import AugmentConfig, CacheConfig, DataConfig
from finetune.data import pipeline
from finetune.data.dataset import Dataset, open_dataset
from finetune.data.images.decode import Decoder
from finetune.data.images.geometry import Geometry
from finetune.data.readers.sources import read_source
from finetune.data.splits import SplitRule
from finetune.tasks.inference import resolve_task

STEPS, GEOMETRY = 600, Geometry(224, 0.875)


def open_directory(directory: Path, cache: Cache) -> Dataset:
    config = DataConfig(str(directory))
    task, index, _ = resolve_task(read_source(config, cache), None)
    return open_dataset(index, task.get_strata, Decoder(GEOMETRY), SplitRule(), cache)


def measure_throughput(batches: Iterable[Any]) -> float:
    timestamps = [time.perf_counter() for _ in batches][20:]
    return 32 * (len(timestamps) - 1) / (timestamps[-1] - timestamps[0])


def create_pipeline(dataset: Dataset, loader: pipeline.BatchLoader) -> Iterable[Any]:
    def read_labels(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.zeros((len(rows), 10), "f4"), np.ones(len(rows), "f4")

    schedule = pipeline.BatchSchedule(len(dataset.train), 32, 0)
    return pipeline.create_training_dataset(
        loader, dataset.train, read_labels, AugmentConfig(), schedule, range(STEPS)
    )


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("--peer-python", required=True, help="a Python that has timm")
    args = parser.parse_args()
    claim_process()
    load_tensorflow()
    with create_scratch_directory() as work_directory, Cache(CacheConfig()) as cache:
        small = generate_images(args.source, 2000, Path(work_directory, "small"))
        script = Path(__file__).with_name("throughput_peer.py")
        output = measure_process(args.peer_python, script, "loader", small).output
        baseline = json.loads(output.splitlines()[-1])["images_per_second"]
        dataset = open_directory(small, cache)
        images = pipeline.ImageLoader(dataset.image_cache, AugmentConfig(), 224)
        loaders: dict[str, pipeline.BatchLoader] = {
            "batches for a GPU": pipeline.CropLoader(images),
            "batches for a CPU": images,
        }
        pairs = {
            job: (measure_throughput(create_pipeline(dataset, loader)), baseline)
            for job, loader in loaders.items()
        }

        def decode_full_size(file: Path) -> np.ndarray:
            return np.asarray(Image.open(file).resize((341, 256), Image.Resampling.BILINEAR))

        large = generate_images(args.source, 128, Path(work_directory, "large"), (4000, 3000))
        start = time.perf_counter()
        list(map_in_parallel(decode_full_size, large.glob("*/*")))
        middle = time.perf_counter()
        open_directory(large, cache)
        pairs["12-megapixel JPEGs"] = 128 / (time.perf_counter() - middle), 128 / (middle - start)
    rows = [(job, f"{a:.0f}", f"{b:.0f}", f"{a / b:.1f}") for job, (a, b) in pairs.items()]
    print_table(("images per second", "finetune", "baseline", "ratio"), rows)


if __name__ == "__main__":
    main()
