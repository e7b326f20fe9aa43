"""The feature cache: each frozen backbone runs once for each view of an image."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import batched
from threading import Event

import numpy as np

from finetune._internal.console import create_progress_bar
from finetune._internal.parallel import map_in_parallel
from finetune.cache.shards import ArrayStore, Batch, Cache
from finetune.config.schema import NO_AUGMENTATION, AugmentConfig
from finetune.data.image_cache import ImageCache
from finetune.data.index import Sample
from finetune.runtimes.base import FeatureExtractor
from finetune.training.profiling import Profiler

VERSION = 3  # raise it when augmentation or folding changes what a row holds
_FLOAT16_MAX = float(np.finfo(np.float16).max)


@dataclass(frozen=True)
class View:
    """One augmentation of every image. Its random parameters are seeded by the image's hash."""

    size: int
    augment: AugmentConfig
    index: int = 0

    @property
    def identity(self) -> list[object]:
        ignored = ("mixup", "cutmix", "detect_flips")  # they leave the cached pixels unchanged
        settings = {k: v for k, v in asdict(self.augment).items() if k not in ignored}
        return [self.size, settings, self.index]


class FeatureCache:
    """One extractor's features of one view. They belong to the weights at construction.

    With a `source`, the extractor's inputs are the rows of that cache, and not images.
    """

    def __init__(
        self,
        extractor: FeatureExtractor,
        view: View,
        image_cache: ImageCache,
        cache: Cache,
        source: FeatureCache | None = None,
    ) -> None:
        self.extractor, self._view, self._image_cache = extractor, view, image_cache
        self._source = source
        # Feature maps are large, so they are stored in half precision.
        dtype = "float16" if len(extractor.output_shape) > 1 else "float32"
        inputs = [VERSION, image_cache.cache_inputs, extractor.identity, view.identity]
        self._arrays = ArrayStore(cache, "features", inputs, dtype)

    def count_bytes(self, row_count: int) -> int:
        *spatial_shape, channels = self.extractor.output_shape
        scale = self._view.size / self.extractor.input_size if len(spatial_shape) == 2 else 1
        value_count = channels * math.prod(math.ceil(length * scale) for length in spatial_shape)
        return row_count * value_count * self._arrays.dtype.itemsize

    def count_missing_bytes(self, samples: Sequence[Sample]) -> int:
        missing_keys = self._arrays.find_missing_keys(map(self._image_cache.get_key, samples))
        return self.count_bytes(len(missing_keys))

    def fill(
        self,
        samples: Sequence[Sample],
        title: str,
        profiler: Profiler | None = None,
        cancelled: Event | None = None,
    ) -> None:
        """Extract the missing features. `cancelled` stops a thread that Ctrl-C cannot reach."""
        samples_by_key = {self._image_cache.get_key(sample): sample for sample in samples}

        def compute_rows(keys: list[bytes]) -> Iterator[Batch]:
            outputs = self.compute([samples_by_key[key] for key in keys], title, profiler)
            key_batches = batched(keys, self.extractor.batch_size, strict=False)
            for key_batch, features in zip(key_batches, outputs, strict=True):
                if cancelled and cancelled.is_set():
                    return
                if self._arrays.dtype != features.dtype:  # NumPy's cast is several times slower
                    import tensorflow as tf

                    clipped = tf.clip_by_value(features, -_FLOAT16_MAX, _FLOAT16_MAX)
                    features = tf.cast(clipped, "float16").numpy()
                yield list(zip(key_batch, features, strict=True))

        self._arrays.compute_missing_rows(samples_by_key, compute_rows)

    def compute(
        self, samples: Sequence[Sample], title: str, profiler: Profiler | None
    ) -> Iterator[np.ndarray]:
        """Yield batches of features, bypassing the cache."""
        batches = self._read_batches(samples)
        if profiler and not self._source:  # whose computation would count as a wait for input
            count = math.ceil(len(samples) / self.extractor.batch_size)
            batches = profiler.time_batches("features", batches, count)
        with create_progress_bar(title, len(samples)) as bar:
            for features in self.extractor.extract(batches):
                yield features
                bar.update(len(features))

    def extract_features(self, batches: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        """Yield the features of batches of any images, bypassing the cache."""
        inputs = self._source.extract_features(batches) if self._source else batches
        return self.extractor.extract(inputs)

    def stream_features(self, samples: Sequence[Sample]) -> Iterator[np.ndarray]:
        """Yield batches of features. Unless all are cached, they are computed and not stored."""
        if self.count_missing_bytes(samples):
            return self.extractor.extract(self._read_batches(samples))
        return map(self.read, batched(samples, self.extractor.batch_size, strict=False))

    def _read_batches(self, samples: Sequence[Sample]) -> Iterable[np.ndarray]:
        if self._source:
            return self._source.stream_features(samples)
        view, image_cache, batch_size = self._view, self._image_cache, self.extractor.batch_size
        if view == View(image_cache.decoder.geometry.size, NO_AUGMENTATION):
            batches = batched(samples, batch_size, strict=False)
            return (images for [images] in map_in_parallel(image_cache.read_centered, batches, 1))
        from finetune.data.pipeline import ImageLoader, create_inference_dataset

        loader = ImageLoader(image_cache, view.augment, view.size)
        return create_inference_dataset(loader, samples, view.index, batch_size)

    def read(self, samples: Sequence[Sample]) -> np.ndarray:
        return np.stack(self._arrays.read([*map(self._image_cache.get_key, samples)]))


class CachedViewLoader:
    """A batch loader of cached feature maps, with another view in each epoch."""

    def __init__(self, caches: Sequence[FeatureCache]) -> None:
        self._caches = caches

    def load(self, samples: Sequence[Sample], view: int) -> np.ndarray:
        return self._caches[view % len(self._caches)].read(samples)
