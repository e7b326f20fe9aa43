"""A backbone as two extractors, so that its frozen prefix runs once for all weights of its tail.

A row of the prefix holds the pooled features of its blocks, and then its flattened output.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, tee

import numpy as np

from finetune.backbones.backbone import Backbone
from finetune.backbones.pooling import FeatureLayer, get_map_shapes, get_split_index
from finetune.runtimes.base import FeatureExtractor


class SplitBackbone:
    """`backbone`, split after `block`. `create_extractor` takes the options of a subgraph."""

    def __init__(
        self, backbone: Backbone, block: str, create_extractor: Callable[..., FeatureExtractor]
    ) -> None:
        self.backbone, self.create_extractor = backbone, create_extractor
        self.split_index = backbone.graph.blocks[block]
        self.prefix_layers = [*filter(self.is_in_prefix, backbone.feature_layers)]
        layers = [*self.prefix_layers, FeatureLayer(block, "flatten")]
        self.prefix = create_extractor(stop=self.split_index, feature_layers=layers)
        self._map_shape = get_map_shapes(backbone.graph)[block]

    def is_in_prefix(self, layer: FeatureLayer) -> bool:
        return get_split_index(self.backbone.graph, layer) <= self.split_index

    def unpack_rows(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the pooled features (n, d) and the feature maps in the prefix's `rows`."""
        pooled, maps = np.hsplit(rows, [-math.prod(self._map_shape)])
        return pooled, maps.reshape(-1, *self._map_shape)


def find_frozen_block(backbone: Backbone, split_index: int) -> str | None:
    """Return the last block up to `split_index` whose output is a map of a known shape."""
    graph = backbone.graph
    frozen = [name for name in get_map_shapes(graph) if graph.blocks[name] <= split_index]
    return frozen[-1] if frozen else None


class TailExtractor:
    """A `FeatureExtractor` from the prefix's rows to the whole backbone's `feature_layers`."""

    def __init__(self, split: SplitBackbone, feature_layers: Sequence[FeatureLayer]) -> None:
        tail_layers = [layer for layer in feature_layers if not split.is_in_prefix(layer)]
        self._split = split
        self._tail = split.create_extractor(start=split.split_index, feature_layers=tail_layers)
        layers = [*split.prefix_layers, *tail_layers]
        widths = [*map(split.backbone.get_feature_width, layers)]
        columns = np.split(np.arange(sum(widths)), [*accumulate(widths)])
        self._columns = np.concatenate([columns[layers.index(layer)] for layer in feature_layers])
        self.identity: list[object] = [split.prefix.identity, self._tail.identity, feature_layers]
        self.output_shape: tuple[int, ...] = self._columns.shape
        self.input_size, self.batch_size = split.prefix.input_size, split.prefix.batch_size

    def extract(self, batches: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        for_pooled, for_maps = tee(map(self._split.unpack_rows, batches))
        outputs = self._tail.extract(maps for _, maps in for_maps)
        for features, (pooled, _) in zip(outputs, for_pooled, strict=True):
            yield np.hstack([pooled, features]).take(self._columns, 1)
