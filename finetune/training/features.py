"""The features of one run: its backbones, their extractors, and the input of its head."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import batched
from threading import Event
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from finetune._internal.console import log
from finetune._internal.tensorflow_setup import disable_tf32
from finetune.artifacts.converted_backbone import ConvertedBackbone, get_converted_backbone
from finetune.artifacts.network import Branch, Network
from finetune.backbones.backbone import Backbone
from finetune.cache.shards import Cache
from finetune.config.schema import NO_AUGMENTATION
from finetune.data.dataset import Dataset
from finetune.data.image_cache import ImageCache
from finetune.data.index import Sample
from finetune.inference.mixed_precision import (
    FLOAT32_BATCH_SIZE,
    compute_float32_logits,
)
from finetune.planning.plan import Plan, tolerates_int8
from finetune.runtimes import create_extractor
from finetune.runtimes.base import ONNX_PRECISIONS, FeatureExtractor
from finetune.runtimes.onnx_cache import CachedOnnxExtractor
from finetune.runtimes.split import SplitBackbone, TailExtractor, find_frozen_block
from finetune.tasks import Task
from finetune.training.backbones import load_backbone
from finetune.training.distribution import choose_strategy
from finetune.training.feature_cache import FeatureCache, View
from finetune.training.prior import Prior
from finetune.training.profiling import Profiler

if TYPE_CHECKING:
    import tensorflow as tf

# Few images are recomputed in float32, so folding the weights first would cost more than it saves.
_FLOAT32_OPTIONS = {"dtype": "float32", "track_weights": True, "batch_size": FLOAT32_BATCH_SIZE}


class FrozenPrefix(NamedTuple):
    """The first backbone's blocks that no stage trains, and their rows for unaugmented images."""

    split: SplitBackbone
    cache: FeatureCache


@dataclass(frozen=True)
class FeatureStore:
    """Opens the feature caches of one run, with extractors that suit its plan and devices."""

    plan: Plan
    image_cache: ImageCache
    cache: Cache
    profiler: Profiler
    prior: Prior | None = None  # the head of a previous run
    custom_strategy: tf.distribute.Strategy | None = None
    prefix: FrozenPrefix | None = None

    @property
    def strategy(self) -> tf.distribute.Strategy:
        """Reading it loads TensorFlow."""
        return self.custom_strategy or choose_strategy(self.plan.devices)

    def load_branch(self, index: int) -> Branch:
        """Return the plan's backbone `index`, with all the feature layers of a linear probe."""
        plan = self.plan.backbones[index]
        if plan.checkpoint and self.plan.is_converted(index):
            backbone: Backbone = ConvertedBackbone(plan.checkpoint, plan.size)
        else:
            with self.strategy.scope():
                backbone = load_backbone(plan, None if self.plan.pretrained else self.plan.seed)
        return Branch(plan.model.name, backbone, backbone.feature_layers)

    def create_extractor(self, backbone: Backbone, index: int, **options: Any) -> FeatureExtractor:
        """`options` override those that the plan gives the backbone `index`."""
        plan = self.plan.backbones[index]
        options = {"dtype": plan.precision, "batch_size": self.plan.frozen_batch, **options}
        return create_extractor(plan.runtime, backbone, strategy=self.strategy, **options)

    def open_cache(
        self,
        extractor: FeatureExtractor,
        view: View | None = None,
        source: FeatureCache | None = None,
    ) -> FeatureCache:
        """Without a `view`, the images are not augmented."""
        view = view or View(self.image_cache.decoder.geometry.size, NO_AUGMENTATION)
        return FeatureCache(extractor, view, self.image_cache, self.cache, source)

    def fill_caches(self, caches: Mapping[str, FeatureCache], samples: Sequence[Sample]) -> bool:
        """Cache frozen layers' outputs, or return False if they would exceed cache.max_gb.

        The keys of `caches` are the titles of their progress bars.
        """
        byte_count = sum(cache.count_missing_bytes(samples) for cache in caches.values())
        if not self.cache.reserve_space(byte_count, "the frozen layers' outputs"):
            log.info(
                "The frozen layers' outputs would exceed cache.max_gb, so they are not cached."
            )
            return False
        with self.profiler.time_phase("features"):
            for title, cache in caches.items():
                cache.fill(samples, title, self.profiler)
        return True

    def cache_prefix(self, backbone: Backbone, dataset: Dataset) -> FeatureStore:
        """Return a store in which every probe and validation reuses `backbone`'s frozen prefix."""
        stages, graph = self.plan.stages, backbone.graph
        split_index = min(graph.find_split_index(s.freeze) for s in stages if not s.solve)
        if not self.plan.caches_prefix or not (block := find_frozen_block(backbone, split_index)):
            return self
        split = SplitBackbone(backbone, block, partial(self.create_extractor, backbone, 0))
        cache = self.open_cache(split.prefix)
        # The training views need about as much space, and may be read many more times.
        has_space = cache.count_bytes(len(dataset.train)) <= self.cache.budget / 2
        samples = [*(dataset.train if stages[-1].solve and has_space else ()), *dataset.val]
        self.fill_caches({"Frozen layers": cache}, samples)
        return replace(self, prefix=FrozenPrefix(split, cache))


class PooledFeatures:
    """The input of a head: the pooled features of all branches, for their weights at first use."""

    def __init__(self, branches: Sequence[Branch], store: FeatureStore) -> None:
        self.branches, self.store = tuple(branches), store
        self._dtypes = [backbone.precision for backbone in store.plan.backbones[: len(branches)]]
        self._converted = [*map(get_converted_backbone, branches)]
        self._open_caches: dict[tuple[int, bool], FeatureCache] = {}

    @property
    def _caches(self) -> list[FeatureCache]:
        return [*map(self._get_cache, range(len(self.branches)))]

    def _get_cache(self, index: int, in_float32: bool = False) -> FeatureCache:
        in_float32 &= self._dtypes[index] != "float32"
        if (key := (index, in_float32)) not in self._open_caches:
            self._open_caches[key] = self._open_cache(*key)
        return self._open_caches[key]

    def _open_cache(self, index: int, in_float32: bool) -> FeatureCache:
        branch, prefix = self.branches[index], self.store.prefix
        if prefix and prefix.split.backbone is branch.backbone and not in_float32:
            tail = TailExtractor(prefix.split, branch.feature_layers)
            return self.store.open_cache(tail, source=prefix.cache)
        return self.store.open_cache(self._create_extractor(index, in_float32))

    def _create_extractor(self, index: int, in_float32: bool) -> FeatureExtractor:
        branch = self.branches[index]
        if converted := self._converted[index]:
            dtype = "float32" if in_float32 else self._dtypes[index]
            return CachedOnnxExtractor(
                converted.onnx, dtype, branch.width, self.store.plan.frozen_batch
            )
        options = _FLOAT32_OPTIONS if in_float32 else {}
        return self.store.create_extractor(
            branch.backbone, index, feature_layers=branch.feature_layers, **options
        )

    def measure_int8_errors(self, samples: Sequence[Sample]) -> np.ndarray | None:
        """Return the extracted features minus those without int8 (n, d), if any branch uses it."""
        if "int8" not in self._dtypes:
            return None
        caches = [self._get_cache(n, dtype == "int8") for n, dtype in enumerate(self._dtypes)]
        with self.store.profiler.time_phase("features"):
            for cache in caches:
                cache.fill(samples, "Checking int8")
        return self.read(samples) - np.hstack([cache.read(samples) for cache in caches])

    def disable_int8(self) -> None:
        """Compute in float32 from now on, and record that in the plan of `store`."""
        self.store = replace(self.store, plan=self.store.plan.replace_int8())
        self._dtypes = [backbone.precision for backbone in self.store.plan.backbones]
        self._open_caches = {
            key: c for key, c in self._open_caches.items() if not self._converted[key[0]]
        }

    def predicts_in_float32(self, task: Task) -> bool:
        """Return whether `compute_logits` has no use for the features that `extract` caches."""
        return "int8" in self._dtypes and not tolerates_int8(task)

    def extract(self, samples: Sequence[Sample], warm_up_float32: bool = False) -> None:
        """Cache the features of `samples`. `warm_up_float32` also prepares `compute_logits`."""
        self._fill_caches(self._caches, samples, warm_up_float32)

    def _fill_caches(
        self, caches: Sequence[FeatureCache], samples: Sequence[Sample], warm_up_float32: bool
    ) -> None:
        if not (byte_count := sum(cache.count_missing_bytes(samples) for cache in caches)):
            return
        store, cancelled = self.store, Event()
        # Heads require these features, so they are stored even beyond cache.max_gb.
        store.cache.reserve_space(byte_count, "features")

        def extract_other_branches() -> None:
            for cache, branch in zip(caches[1:], self.branches[1:], strict=True):
                cache.fill(samples, branch.name, cancelled=cancelled)
            if warm_up_float32 and self._dtypes[0] not in ONNX_PRECISIONS:
                next(self._get_cache(0, in_float32=True).extractor.extract([blank_batch]))

        size = store.image_cache.decoder.geometry.size
        blank_batch = np.zeros((FLOAT32_BATCH_SIZE, size, size, 3), np.uint8)
        # On a second thread, the other branches use the cores that TensorFlow leaves idle.
        is_tensorflow = not any(self._converted)
        is_concurrent = is_tensorflow and store.strategy.num_replicas_in_sync == 1
        with (
            store.profiler.time_phase("features"),
            disable_tf32() if is_tensorflow else nullcontext(),
            ThreadPoolExecutor(1) as pool,
        ):
            future = pool.submit(extract_other_branches) if is_concurrent else None
            try:
                caches[0].fill(samples, self.branches[0].name, store.profiler)
                future.result() if future else extract_other_branches()
            finally:
                cancelled.set()

    def read(self, samples: Sequence[Sample]) -> np.ndarray:
        """Return the extracted features of `samples`, of shape (n, d)."""
        return np.hstack([cache.read(samples) for cache in self._caches])

    def read_first_branch(self, samples: Sequence[Sample]) -> np.ndarray:
        return self._get_cache(0).read(samples)

    def compute_flipped(self, samples: Sequence[Sample]) -> np.ndarray:
        """Return the first branch's features of the horizontally flipped images, uncached."""
        cache, read_images = self._get_cache(0), self.store.image_cache.read_centered
        batches = batched(samples, cache.extractor.batch_size, strict=False)
        with self.store.profiler.time_phase("features"), disable_tf32():
            images = (np.ascontiguousarray(read_images(batch)[:, :, ::-1]) for batch in batches)
            return np.concatenate([*cache.extract_features(images)])

    def compute_logits(self, network: Network, samples: Sequence[Sample]) -> np.ndarray:
        """Return logits (n, outputs) that give the predictions of the saved float32 model."""
        in_float32 = self.predicts_in_float32(network.task)
        caches = [self._get_cache(index, in_float32) for index in range(len(self.branches))]
        dtypes = ["float32"] * len(caches) if in_float32 else self._dtypes
        self._fill_caches(caches, samples, False)

        def compute_batch(batch: Sequence[Sample]) -> np.ndarray:
            def recompute_features(index: int, rows: np.ndarray) -> np.ndarray:
                cache, borderline = self._get_cache(index, True), [batch[n] for n in rows]
                cache.fill(borderline, "Recomputing in float32")
                return cache.read(borderline)

            features = [cache.read(batch) for cache in caches]
            return compute_float32_logits(network, features, dtypes, recompute_features)

        return np.concatenate([*map(compute_batch, batched(samples, 1024, strict=False))])
