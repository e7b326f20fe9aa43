"""Indexing many images in each layout: listing them, and then identifying them by content.

indexing.py CLASS_DIRECTORIES [COUNT]
"""

import shutil
import sys
import time
from pathlib import Path

from measure import create_scratch_directory, generate_images, print_table

from finetune.cache.shards import Cache
from finetune.config.schema import CacheConfig, DataConfig
from finetune.data.image_cache import identify_images
from finetune.data.images.decode import Decoder
from finetune.data.images.geometry import Geometry
from finetune.data.readers.sources import read_source


def measure_cpu_seconds(source: Path) -> tuple[float, float]:
    with Cache(CacheConfig()) as cache:
        start = time.process_time()
        index = read_source(DataConfig(path=str(source)), cache)
        listed = time.process_time()
        identify_images(index, Decoder(Geometry(224)), cache)
        return listed - start, time.process_time() - start


def main() -> None:
    count = int(sys.argv[2]) if sys.argv[2:] else 100_000
    with create_scratch_directory() as work:
        directory = generate_images(Path(sys.argv[1]), count, Path(work, "set/images"), (16, 16))
        table = directory.with_name("labels.csv")
        lines = (f"{file.stem},{file.parent.name}\n" for file in directory.glob("*/*"))
        table.write_text("id,label\n" + "".join(lines))
        archive = Path(shutil.make_archive(str(Path(work, "images")), "zip", directory))
        rows = [
            (name, attempt, *(f"{seconds:.1f}" for seconds in measure_cpu_seconds(source)))
            for name, source in (("directories", directory), ("zip", archive), ("id table", table))
            for attempt in ("first", "second")
        ]
    print_table((f"{count:,} images", "time", "CPU seconds to list", "and identify"), rows)


if __name__ == "__main__":
    main()
