"""Helpers that write small datasets and read their indexes."""

import io
import zlib
from collections import Counter

import numpy as np
from PIL import Image

from finetune.cache.shards import Cache
from finetune.config.schema import CacheConfig, DataConfig
from finetune.data.readers.sources import find_images, read_source


def create_pixels(name):
    return np.random.default_rng(zlib.crc32(name.encode())).integers(0, 256, (16, 16, 3), np.uint8)


def encode_image(name, mask=False):
    image = Image.fromarray(create_pixels(name)[..., 0] > 160 if mask else create_pixels(name))
    image.save(file := io.BytesIO(), "JPEG" if name.lower().endswith(("jpg", "jpeg")) else "PNG")
    return file.getvalue()


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def write_images(root, *names, count=4, mask=False):
    """Write images. `{}` in a name, or a trailing slash, expands to `count` numbered files."""
    for name in names:
        pattern = f"{name}{{}}.png" if name.endswith("/") else name
        for path in {pattern.format(number) for number in range(count)}:
            write_file(root / path, encode_image(path, mask))
    return root


def read_index(path=None, data=None, **settings):
    with Cache(CacheConfig()) as cache:
        return read_source(DataConfig(path=path and str(path), **settings), cache, data)


def find_image_names(source, **settings):
    with Cache(CacheConfig()) as cache:
        return [image.name for image in find_images(source, DataConfig(**settings), cache)]


def count_samples(index):
    """Count by split and label: {"train cat": 4, "test": 2}, where test is unlabeled."""
    return Counter(" ".join(filter(None, (s.split, s.label))) for s in index.samples)
