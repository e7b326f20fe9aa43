"""The speed of a network on this machine."""

import timeit
from functools import partial

import numpy as np

from finetune.inference.predictor import Predictor


def measure_throughput(predictor: Predictor, shape: tuple[int, int]) -> float:
    """Return the backbones' images per second, without decoding or float32 recomputation."""
    pixels = np.random.default_rng(0).integers(256, size=(predictor.batch_size, *shape, 3))
    run_batch = partial(predictor.extract_features or predictor, pixels.astype(np.uint8))
    return len(pixels) / min(timeit.repeat(run_batch, repeat=3, number=1))  # the first warms up
