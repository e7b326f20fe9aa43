"""Jobs whose memory or time must not grow with the size of their input.

scaling.py CLASS_DIRECTORIES [embed convert solve]
"""

import sys
from collections.abc import Iterator
from pathlib import Path

from measure import (
    FINETUNE,
    create_scratch_directory,
    generate_images,
    measure_process,
    print_table,
)
from safetensors.numpy import load_file, save_file

from finetune.backbones.hub import locate_checkpoint
from finetune.config.compose import load_config

Rows = Iterator[tuple[str, float, object]]
START_UP = """
import finetune.api
from finetune._internal import tensorflow_setup
tensorflow_setup.claim_process()
tensorflow_setup.load_tensorflow()
import keras
keras.layers.Dense(1).build((1, 1))
"""
# Classes that overlap, read from disk as the trainer reads them.
FIT_PROBE = """
import sys, numpy as np
from finetune.tasks import Multiclass
from finetune.heads.base import FeatureBlock, FeatureSet
from finetune.heads.linear import LinearHead
count, widths = 200_000, [768, 672, 1536, 672, 1536, 1280, 1400]
random, width = np.random.default_rng(0), sum(widths)
labels, task = random.integers(0, 1000, count), Multiclass(tuple(map(str, range(1000))))
centers = random.normal(0, 0.3, (1000, 256)).astype("f4")
mixing = random.normal(0, 1 / 16, (256, width)).astype("f4")
with open(sys.argv[1], "w+b", buffering=0) as file:
    for chunk in np.split(labels, 200):
        ((centers[chunk] + random.standard_normal((1000, 256), "f4")) @ mixing).clip(0).tofile(file)
    def read_rows(indices):
        rows = np.empty((len(indices), width), "f4")
        for row, index in zip(rows, indices):
            file.seek(int(index) * row.nbytes)
            file.readinto(row)
        return rows
    blocks = [FeatureBlock(str(w), [w], 0.3) for w in widths]
    fit = LinearHead.fit(FeatureSet(read_rows, blocks, labels, labels, np.arange(count) // 2), task)
print(np.mean(fit.scores[:20_000].argmax(1) == labels[:20_000]))
"""


def measure_embed(source: Path, work: Path) -> Rows:
    for count in (500, 5000):
        images = generate_images(source, count, work / f"embed{count}")
        settings = ("model=inception", "layer=Mixed_6e", "pool=false", f"output={work}/out.h5")
        result = measure_process(*FINETUNE, "embed", *settings, f"images={images}")
        yield f"embed 17x17x768 features of {count:,} images", result.seconds, round(result.peak_mb)


def measure_convert(_: Path, work: Path) -> Rows:
    [shard] = locate_checkpoint(load_config("model=resnet50").model).fetch_shards()
    tensors, directory = load_file(shard), work / "shards"
    directory.mkdir()
    names = sorted(tensors, key=lambda name: tensors[name].nbytes)
    for index in range(20):
        save_file({n: tensors[n] for n in names[index::20]}, directory / f"{index}.safetensors")
    result = measure_process(sys.executable, "-c", START_UP)
    yield "load finetune and TensorFlow", result.seconds, round(result.peak_mb)
    settings = ("model=resnet50", f"model.weights={directory}", f"output={work}/out.keras")
    result = measure_process(*FINETUNE, "convert", *settings)
    sizes = [path.stat().st_size / 1e6 for path in directory.iterdir()]
    job = f"convert {sum(sizes):.0f} MB in 20 shards of up to {max(sizes):.0f} MB"
    yield job, result.seconds, round(result.peak_mb)


def measure_probe(_: Path, work: Path) -> Rows:
    result = measure_process(sys.executable, "-c", FIT_PROBE, work / "rows")
    job = f"linear probe, 200,000 x 7,864 in 1,000 classes ({float(result.output):.0%} out of fold)"
    yield job, result.seconds, round(result.peak_mb)


def main() -> None:
    by_name = {"embed": measure_embed, "convert": measure_convert, "solve": measure_probe}
    jobs = [by_name[name] for name in sys.argv[2:] or by_name]
    with create_scratch_directory() as work:
        rows = [row for job in jobs for row in job(Path(sys.argv[1]), Path(work))]
    print_table(("job", "seconds", "peak MB"), [(job, f"{s:.1f}", mb) for job, s, mb in rows])


if __name__ == "__main__":
    main()
