"""Near-duplicate detection: its recall for each transform, its false positives, and its time.

python scripts/benchmarks/near_duplicates.py DIRECTORY ...  # of JPEG images
python scripts/benchmarks/near_duplicates.py                # synthetic, up to 100,000
"""

import io
import sys
import time
from collections.abc import Callable
from pathlib import Path
from random import Random

import numpy as np
from PIL import Image

from finetune.data.duplicates.clustering import cluster_duplicates
from finetune.data.images.decode import THUMBNAIL_SIZE, Decoder
from finetune.data.images.geometry import Geometry

IMAGES_PER_TRANSFORM = 40
DECODER, RANDOM = Decoder(Geometry(160, fit="squash")), Random(0)
Transform = Callable[[Image.Image], Image.Image]


def reencode_image(image: Image.Image) -> Image.Image:
    image.reduce(2).save(file := io.BytesIO(), "jpeg", quality=RANDOM.randint(40, 80))
    return Image.open(file)


def flip_image(image: Image.Image) -> Image.Image:
    return image.transpose(RANDOM.choice(list(Image.Transpose)))


def change_exposure(image: Image.Image) -> Image.Image:
    gain, gamma = RANDOM.uniform(0.6, 1.4), RANDOM.uniform(0.7, 1.4)
    return image.point(lambda level: min(255, 255 * gain * (level / 255) ** gamma))


def rotate_image(image: Image.Image, degrees: float = 10) -> Image.Image:
    return image.rotate(RANDOM.uniform(-degrees, degrees), Image.Resampling.BILINEAR)


def shift_image(image: Image.Image) -> Image.Image:
    x, y = (round(length * RANDOM.uniform(-0.06, 0.06)) for length in image.size)
    return image.rotate(0, translate=(x, y))


def crop_image(image: Image.Image, min_fraction: float = 0.9) -> Image.Image:
    fraction = RANDOM.uniform(min_fraction, min_fraction + 0.1)
    x, y = (RANDOM.uniform(0, 1 - fraction) for _ in "xy")
    return image.crop(tuple(np.array([x, y, x + fraction, y + fraction]) * (image.size * 2)))


TRANSFORMS: dict[str, Transform] = {
    "re-encoded": reencode_image,
    "mirrored": flip_image,
    "re-exposed": change_exposure,
    "tilted": rotate_image,
    "shifted": shift_image,
    "cropped": crop_image,
    "cropped more": lambda image: crop_image(image, 0.8),
    "combined": lambda image: reencode_image(
        change_exposure(flip_image(crop_image(rotate_image(image, 4))))
    ),
}


def measure_recall(
    name: str, thumbnails: np.ndarray, load_image: Callable[[int], Image.Image]
) -> None:
    start = time.process_time()
    sizes = np.bincount(cluster_duplicates(thumbnails))
    seconds = time.process_time() - start
    originals = np.reshape(
        RANDOM.sample(range(len(thumbnails)), IMAGES_PER_TRANSFORM * len(TRANSFORMS)),
        (-1, IMAGES_PER_TRANSFORM),
    )
    duplicates = [
        DECODER.decode(transform(load_image(n)))[1]
        for transform, rows in zip(TRANSFORMS.values(), originals, strict=True)
        for n in rows
    ]
    clusters = cluster_duplicates(np.concatenate([thumbnails, duplicates]))
    recalls = (clusters[originals] == clusters[len(thumbnails) :].reshape(originals.shape)).mean(1)
    summary = ", ".join(f"{k} {recall:.2f}" for k, recall in zip(TRANSFORMS, recalls, strict=True))
    print(
        f"{name}: {len(thumbnails):,} images, {seconds:.2f} s of CPU, {sizes[sizes > 1].sum()} "
        f"clustered, largest cluster {sizes.max()}; recall: {summary}"
    )


def benchmark_directory(directory: Path) -> None:
    files = sorted(directory.rglob("*.jpg"))
    thumbnails = np.array([DECODER.decode(str(file))[1] for file in files])
    measure_recall(directory.name, thumbnails, lambda n: Image.open(files[n]).convert("RGB"))


def benchmark_synthetic(count: int) -> None:
    def create_scene(seed: int, side: int = 160) -> Image.Image:
        random = np.random.default_rng(seed)
        layers = (Image.fromarray(random.normal(0, 120 / n**0.7, (n, n))) for n in (4, 9, 24))
        levels = sum(np.asarray(layer.resize((side, side))) for layer in layers)
        return Image.fromarray(np.clip(levels + 128, 0, 255).astype(np.uint8))

    measure_recall(
        "synthetic", np.array([create_scene(n, THUMBNAIL_SIZE) for n in range(count)]), create_scene
    )


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        benchmark_directory(Path(argument))
    for count in () if sys.argv[1:] else (1_000, 10_000, 100_000):
        benchmark_synthetic(count)
