"""The tf.data pipeline of a decoder, which reads cached feature maps and target grids."""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from finetune.backbones.pyramid import FeatureMap, list_slices
from finetune.config.schema import Stage
from finetune.data.index import Sample
from finetune.tasks.dense import DecoderTask
from finetune.training.dense.features import DenseFeatures, RowCache

_DROPOUT_RATE = 0.15
_MIN_DROPOUT_CHANNELS = 100  # the narrow maps locate edges, and have no channel to spare


class BatchSource:
    """Each epoch has every image once, in one of its views. The order follows from the seed."""

    def __init__(self, views: Sequence[Sequence[RowCache]], samples: Sequence[Sample], seed: int):
        self._views, self._samples, self._seed = views, samples, seed
        self.ready_times: deque[float] = deque()

    def count_steps(self, stage: Stage) -> int:
        return max(1, round(len(self._samples) / stage.batch_size))

    def read_batch(self, rows: Sequence[int], epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """A view's caches are those of each branch, and last that of the targets."""
        examples = [
            [
                cache.read([self._samples[row]])[0]
                for cache in self._views[(row + epoch) % len(self._views)]
            ]
            for row in rows
        ]
        features = np.concatenate([part for example in examples for part in example[:-1]])
        return features.reshape(len(rows), -1), np.stack([example[-1] for example in examples])

    def create_dataset(
        self, stage: Stage, stage_index: int, first_epoch: int, noisy_maps: Sequence[FeatureMap]
    ) -> tf.data.Dataset:
        def iterate_batches() -> Iterator[tuple[np.ndarray, np.ndarray]]:
            for epoch in range(first_epoch, stage.epochs):
                random = np.random.default_rng([self._seed, stage_index, epoch])
                order = random.permutation(len(self._samples))
                for rows in np.resize(order, (self.count_steps(stage), stage.batch_size)):
                    batch = self.read_batch(rows.tolist(), epoch)
                    _drop_channels(batch[0], noisy_maps, random)
                    self.ready_times.append(time.perf_counter())
                    yield batch

        self.ready_times.clear()
        examples = self.read_batch([0], 0)
        signature = tuple(
            tf.TensorSpec((stage.batch_size, *x.shape[1:]), x.dtype) for x in examples
        )
        options = tf.data.Options()
        options.autotune.enabled = False  # its thread would delay the end of the iterator
        dataset = tf.data.Dataset.from_generator(iterate_batches, output_signature=signature)
        return dataset.prefetch(2).with_options(options)


def _drop_channels(features: np.ndarray, maps: Sequence[FeatureMap], random: Any) -> None:
    """Spatial dropout, in place. NumPy multiplies float16 slowly, so this masks its bits."""
    for row in features.view(np.uint16):
        for feature_map, columns in zip(maps, list_slices(maps), strict=True):
            if (channels := feature_map.shape[-1]) >= _MIN_DROPOUT_CHANNELS:
                is_kept = random.random(channels) >= _DROPOUT_RATE
                row[columns].reshape(-1, channels)[:] &= is_kept * np.uint16(0xFFFF)


def cache_views(
    task: DecoderTask, samples: Sequence[Sample], features: DenseFeatures
) -> list[list[RowCache]]:
    views = []
    for index in range(features.plan.stages[0].views):
        views.append([*features.open_features(index), features.open_targets(task, index)])
        features.fill_caches(views[-1], samples, f"feature maps of view {index + 1}")
    return views


def open_validation(
    task: DecoderTask, samples: Sequence[Sample], features: DenseFeatures
) -> tf.data.Dataset:
    """Return the validation split, for the `val_loss` that a caller's callbacks may monitor."""
    caches = [*features.open_features(0), features.open_targets(task, 0)]
    features.fill_caches(caches, samples, "validation feature maps")
    source = BatchSource([caches], samples, 0)
    signature = tuple(map(tf.TensorSpec.from_tensor, map(tf.constant, source.read_batch([0], 0))))
    dataset = tf.data.Dataset.from_generator(
        lambda: (source.read_batch([row], 0) for row in range(len(samples))),
        output_signature=signature,
    )
    return dataset.apply(tf.data.experimental.assert_cardinality(len(samples)))
