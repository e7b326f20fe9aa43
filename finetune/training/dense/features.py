"""The feature maps and the target grids of a dense task, cached in half precision."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from functools import partial
from itertools import batched
from typing import Any

import numpy as np

from finetune._internal.console import create_progress_bar, log
from finetune._internal.parallel import map_in_parallel
from finetune.artifacts.converted_backbone import ConvertedBackbone, get_converted_backbone
from finetune.artifacts.network import Branch
from finetune.backbones.pooling import OUTPUT_LAYER
from finetune.backbones.pyramid import FeatureMap, PyramidBackbone
from finetune.cache.shards import ArrayStore, Batch, hash_value
from finetune.data.index import Sample
from finetune.data.targets import hash_regions
from finetune.data.views import DenseView
from finetune.heads.decoder import CELL_SIZE
from finetune.runtimes.base import FeatureExtractor
from finetune.runtimes.onnx_cache import CachedOnnxExtractor
from finetune.tasks.dense import DecoderTask
from finetune.training.backbones import load_backbone
from finetune.training.features import FeatureStore

VERSION, _TARGET_VERSION = 1, 2  # raise them when the views or the target grids change
_FLOAT16_MAX = float(np.finfo(np.float16).max)


class RowCache:
    """One array for each sample. What is not cached is computed on every read."""

    def __init__(
        self,
        store: ArrayStore,
        get_key: Callable[[Sample], bytes],
        compute: Callable[[Sequence[Sample]], Iterator[Sequence[np.ndarray]]],  # yields batches
        row_length: int,
    ) -> None:
        self._store, self._get_key, self._compute = store, get_key, compute
        self._row_bytes = row_length * store.dtype.itemsize

    def count_missing_bytes(self, samples: Sequence[Sample]) -> int:
        return self._row_bytes * len(self._store.find_missing_keys(map(self._get_key, samples)))

    def fill(self, samples: Sequence[Sample], title: str) -> None:
        by_key = {self._get_key(sample): sample for sample in samples}

        def compute_rows(keys: list[bytes]) -> Iterator[Batch]:
            remaining_keys = iter(keys)
            with create_progress_bar(title, len(keys)) as bar:
                for rows in self._compute([by_key[key] for key in keys]):
                    yield [(next(remaining_keys), self._cast_row(row)) for row in rows]
                    bar.update(len(rows))

        self._store.compute_missing_rows(by_key, compute_rows)

    def read(self, samples: Sequence[Sample]) -> list[np.ndarray]:
        keys = [*map(self._get_key, samples)]
        if all(key in self._store for key in keys):
            return self._store.read(keys)
        return [self._cast_row(row) for rows in self._compute(samples) for row in rows]

    def _cast_row(self, row: np.ndarray) -> np.ndarray:
        if row.dtype == np.float32 and self._store.dtype == np.float16:
            row = row.clip(-_FLOAT16_MAX, _FLOAT16_MAX)
        return row.astype(self._store.dtype, copy=False)


class DenseFeatures:
    """Opens the caches of one run's branches, for their weights at that time."""

    def __init__(self, store: FeatureStore) -> None:
        self.store, self.plan = store, store.plan
        self.branches = [*map(self._load_branch, range(len(store.plan.backbones)))]
        self._extractors: dict[tuple[Any, str], FeatureExtractor] = {}

    def _load_branch(self, index: int) -> Branch:
        plan = self.plan.backbones[index]
        if plan.checkpoint and plan.runtime == "onnx":
            backbone: Any = ConvertedBackbone(plan.checkpoint, plan.size, plan.pyramid)
        else:
            backbone = load_backbone(plan)
        return Branch(plan.model.name, backbone, (OUTPUT_LAYER,))

    def get_maps(self, index: int) -> tuple[FeatureMap, ...]:
        backbone = self.branches[index].backbone
        assert isinstance(backbone, ConvertedBackbone | PyramidBackbone)
        return backbone.maps

    def unfreeze_first_branch(self) -> PyramidBackbone:
        """Replace the first backbone with one that is built in Keras, and return that."""
        backbone = load_backbone(self.plan.backbones[0])
        assert isinstance(backbone, PyramidBackbone)
        self.branches[0] = Branch(self.branches[0].name, backbone, (OUTPUT_LAYER,))
        return backbone

    def open_features(self, view_index: int | None) -> list[RowCache]:
        """Return each branch's cache of a training view or, with None, of float32 features."""
        return [self._open_branch(index, view_index) for index in range(len(self.branches))]

    def _open_branch(self, index: int, view_index: int | None) -> RowCache:
        image_cache, branch = self.store.image_cache, self.branches[index]
        precision = "float32" if view_index is None else self.plan.backbones[index].precision
        extractor = self._get_extractor(index, precision)

        def read_images(samples: Sequence[Sample]) -> np.ndarray:
            pairs = zip(samples, image_cache.read_scaled(samples), strict=True)
            return np.stack(
                [self._create_view(s, view_index or 0).transform_image(x) for s, x in pairs]
            )

        def compute_features(samples: Sequence[Sample]) -> Iterator[Any]:
            batches = [*batched(samples, extractor.batch_size, strict=False)]
            images: Any = (x for [x] in map_in_parallel(read_images, batches, 1))
            if not index and view_index == 0 and "features" not in self.store.profiler.timers:
                images = self.store.profiler.time_batches("features", images, len(batches))
            return extractor.extract(images)

        inputs = [
            VERSION,
            image_cache.cache_inputs,
            extractor.identity,
            self._describe_view(view_index),
        ]
        arrays = ArrayStore(
            self.store.cache, "features", inputs, "float32" if view_index is None else "float16"
        )
        maps = self.get_maps(index)
        length = branch.width * (
            1 if self._has_decoder else math.prod((*maps[0].grid, *maps[0].tiles))
        )
        return RowCache(arrays, image_cache.get_key, compute_features, length)

    @property
    def _has_decoder(self) -> bool:
        return not self.plan.stages[0].solve

    def _get_extractor(self, index: int, dtype: str) -> FeatureExtractor:
        branch = self.branches[index]
        if converted := get_converted_backbone(branch):
            return CachedOnnxExtractor(converted.onnx, dtype, branch.width, self.plan.frozen_batch)
        if (key := (id(branch), dtype)) not in self._extractors:
            self._extractors[key] = self.store.create_extractor(branch.backbone, index, dtype=dtype)
        return self._extractors[key]

    def open_targets(self, task: DecoderTask, view_index: int) -> RowCache:
        rows, columns = self.plan.grid
        grid = rows * CELL_SIZE // task.stride, columns * CELL_SIZE // task.stride

        def encode_sample(sample: Sample) -> np.ndarray:
            return task.encode_grid(sample.target, self._create_view(sample, view_index), grid)

        def get_key(sample: Sample) -> bytes:
            return hash_value(
                [sample.digest.hex(), hash_regions(sample.target), str(sample.target)]
            )

        inputs = [VERSION, _TARGET_VERSION, task.to_json(), grid, self._describe_view(view_index)]
        arrays = ArrayStore(self.store.cache, "features", inputs, "float16")
        return RowCache(
            arrays, get_key, partial(map_in_parallel, encode_sample), 7 * math.prod(grid)
        )

    def _create_view(self, sample: Sample, index: int) -> DenseView:
        height, width = self.plan.geometry.shape
        return DenseView.from_digest(sample.digest, index, self.plan.augment, height == width)

    def _describe_view(self, index: int | None) -> object:
        return [index, asdict(self.plan.augment)] if index else None

    def fill_caches(
        self, caches: Sequence[RowCache], samples: Sequence[Sample], title: str
    ) -> bool:
        """Cache the rows of `samples`, or return False if they would exceed cache.max_gb."""
        byte_count = sum(cache.count_missing_bytes(samples) for cache in caches)
        if not self.store.cache.reserve_space(byte_count, title):
            log.info(f"The {title} would exceed cache.max_gb, so they are computed on every read.")
            return False
        with self.store.profiler.time_phase("features"):
            for cache in caches:
                cache.fill(samples, title.capitalize())
        return True
