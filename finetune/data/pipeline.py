"""Batch loaders and their tf.data pipelines. Only the pipelines import TensorFlow.

Order and augmentation are functions of seed, stage, epoch and position.
"""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from finetune._internal.parallel import count_cores
from finetune.config.schema import NO_AUGMENTATION, AugmentConfig
from finetune.data import augmentation
from finetune.data.image_cache import ImageCache
from finetune.data.index import Sample

if TYPE_CHECKING:
    import tensorflow as tf

_TENSOR_ALIGNMENT = 64  # bytes


class BatchLoader(Protocol):
    """Loads a batch's inputs as a NumPy array or a tuple of them, on tf.data's threads."""

    def load(self, samples: Sequence[Sample], view: int) -> Any: ...


@dataclass
class ImageLoader:
    """Loads augmented uint8 images of shape (n, size, size, 3) from the image cache."""

    image_cache: ImageCache
    augment: AugmentConfig
    size: int
    seed: int = 0

    def load(self, samples: Sequence[Sample], view: int) -> np.ndarray:
        if self.augment == NO_AUGMENTATION and self.size == self.image_cache.decoder.geometry.size:
            return self.image_cache.read_centered(samples)
        return augmentation.augment_on_host(*self.read_crops(samples, view), self.size)

    def read_crops(self, samples: Sequence[Sample], view: int) -> tuple[list[Any], np.ndarray]:
        """Return each image's crop, and the matrix of `compute_transforms`."""
        images, geometry = self.image_cache.read_scaled(samples), self.image_cache.decoder.geometry
        draws = augmentation.draw_uniforms(samples, self.seed, view)
        transforms = augmentation.compute_transforms(images, draws, self.augment, geometry)
        return augmentation.crop_images(images, transforms), transforms


@dataclass
class CropLoader:
    """Loads the inputs of `augment_on_device`: uint8 pixels (n, capacity, 3) and transforms.

    Each crop is flattened in row-major order, so crops of all shapes share one tensor shape.
    """

    images: ImageLoader

    def load(self, samples: Sequence[Sample], view: int) -> tuple[np.ndarray, np.ndarray]:
        crops, transforms = self.images.read_crops(samples, view)
        geometry = self.images.image_cache.decoder.geometry
        aspect_ratio = augmentation.MAX_ASPECT_RATIO if geometry.fit == "crop" else 1
        capacity = geometry.side * math.ceil(geometry.side * aspect_ratio)
        pixels = _allocate_aligned((len(crops), capacity, 3))
        for row, crop in zip(pixels, crops, strict=True):
            row[: crop.size // 3].reshape(crop.shape)[:] = crop
        return pixels, transforms


def _allocate_aligned(shape: tuple[int, ...]) -> np.ndarray:
    """Return uninitialized uint8. TensorFlow would copy an unaligned array, holding the GIL."""
    buffer = np.empty(math.prod(shape) + _TENSOR_ALIGNMENT, np.uint8)
    return buffer[-buffer.ctypes.data % _TENSOR_ALIGNMENT :][: math.prod(shape)].reshape(shape)


@dataclass(frozen=True)
class BatchSchedule:
    """The sample indices of each training step. Every batch is full."""

    sample_count: int
    batch_size: int
    seed: int

    @property
    def steps_per_epoch(self) -> int:
        return max(1, round(self.sample_count / self.batch_size))

    def get_indices(self, step: int) -> np.ndarray:
        epoch, position = divmod(step, self.steps_per_epoch)
        start = position * self.batch_size
        order = _shuffle_indices(self.sample_count, self.seed, epoch)
        return order.take(range(start, start + self.batch_size), mode="wrap")


@lru_cache(4)
def _shuffle_indices(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count)


class InputWaitTimer:
    """Measures how long a training loop waits for the host to load its batches.

    The duration of `next` would also count a transfer that is queued behind a GPU's computation.
    """

    def __init__(self) -> None:
        self.shards_per_batch = 1
        self._load_times: dict[int, float] = {}
        self._consumed_count = 0

    def record_load(self, index: int) -> None:
        self._load_times[index] = time.perf_counter()

    def measure_wait(self, batch_count: int, request_time: float) -> float:
        """Return the seconds from `request_time` until the next `batch_count` had been loaded."""
        start = self._consumed_count
        self._consumed_count += batch_count * self.shards_per_batch
        load_times = (self._load_times.pop(n) for n in range(start, self._consumed_count))
        return max(request_time, *load_times) - request_time


def create_inference_dataset(
    loader: BatchLoader, samples: Sequence[Sample], view: int, batch_size: int = 32
) -> tf.data.Dataset:
    def load_batch(index: int) -> Any:
        return loader.load(samples[index * batch_size : (index + 1) * batch_size], view)

    example = loader.load(samples[:1], view) if samples else np.empty(0)
    return _create_dataset(load_batch, math.ceil(len(samples) / batch_size), example, None)


def create_training_dataset(
    loader: BatchLoader,
    samples: Sequence[Sample],
    read_labels: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]],
    augment: AugmentConfig,
    schedule: BatchSchedule,
    steps: range,
    shard_count: int = 1,
    local_shards: range = range(1),
    timer: InputWaitTimer | None = None,
    prefetch_count: int = 2,
) -> tf.data.Dataset:
    """Return a dataset of inputs to `augment_batch`, with one element for each shard.

    Args:
        read_labels: Maps k row indices to their label matrix (k, outputs) and weights (k,).
        shard_count: The shards of each step's batch, over all replicas and accumulation steps.
        local_shards: The indices of the shards that this process loads.
        prefetch_count: The number of loaded shards to buffer on the host.
    """

    def load_rows(rows: np.ndarray, epoch: int) -> dict[str, Any]:
        shard = [samples[row] for row in rows]
        # The sample weight is the targets' last column, so that mixing interpolates it too.
        batch = {"inputs": loader.load(shard, epoch), "targets": np.column_stack(read_labels(rows))}
        if augment.mixup or augment.cutmix:
            draws = augmentation.draw_uniforms(shard, schedule.seed, epoch)
            batch["mixing"] = augmentation.plan_mixing(draws, augment)
        return batch

    def load_shard(index: int) -> dict[str, Any]:
        step, position = steps[index // len(local_shards)], index % len(local_shards)
        rows = np.split(schedule.get_indices(step), shard_count)[local_shards[position]]
        batch = load_rows(rows, step // schedule.steps_per_epoch)
        if timer:
            timer.record_load(index)
        return batch

    count, shard_size = len(steps) * len(local_shards), schedule.batch_size // shard_count
    example = load_rows(np.arange(1), 0)
    return _create_dataset(load_shard, count, example, shard_size, prefetch_count)


def _create_dataset(
    load: Callable[[int], Any],
    count: int,
    example: Any,
    batch_size: int | None,
    prefetch_count: int = 2,
) -> tf.data.Dataset:
    """Return `load(0)` to `load(count - 1)`, which have the structure and dtypes of `example`."""
    import tensorflow as tf

    arrays = tf.nest.flatten(example)
    dtypes, shapes = [a.dtype for a in arrays], [(batch_size, *a.shape[1:]) for a in arrays]

    @tf.autograph.experimental.do_not_convert
    def load_tensors(index: tf.Tensor) -> Any:
        tensors = tf.numpy_function(lambda n: tf.nest.flatten(load(int(n))), [index], dtypes)
        shaped = map(tf.ensure_shape, tf.nest.flatten(tensors), shapes, strict=True)
        return tf.nest.pack_sequence_as(example, [*shaped])

    options = tf.data.Options()
    # With autotuning on, closing an iterator waits up to a second for the tuner to wake.
    options.autotune.enabled = False
    # The Python code of the loaders holds the GIL, so more threads would only delay the step's.
    batches = tf.data.Dataset.range(count).map(load_tensors, min(count_cores(), 8), True)
    return batches.prefetch(prefetch_count).with_options(options)
