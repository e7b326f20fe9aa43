"""The base class of the runtimes, which holds everything that is independent of how they run."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from finetune.backbones.backbone import Backbone
from finetune.backbones.pooling import FeatureLayer
from finetune.runtimes import BATCH_SIZE


@dataclass(eq=False)
class SubgraphExtractor(ABC):
    """A `FeatureExtractor` that runs `backbone.graph[start:stop]`.

    Args:
        dtype: The type to compute in. The features are always float32.
        start: A split index. At 0 the inputs are pixels; otherwise they are feature maps.
        feature_layers: The layers to pool and concatenate. Without any, the subgraph's output.
        track_weights: Read the Keras variables on every call instead of folding a copy once, which
            starts sooner and runs slower. Only TensorFlow can, so `create_extractor` selects it.
        batch_size: The number of images that one device runs at a time.
        strategy: The `tf.distribute.Strategy` whose local devices may divide each batch.
    """

    backbone: Backbone
    dtype: str
    start: int = 0
    stop: int | None = None
    feature_layers: Sequence[FeatureLayer] = ()
    track_weights: bool = False
    batch_size: int = BATCH_SIZE
    strategy: Any = None

    def __post_init__(self) -> None:
        self.subgraph = self.backbone.graph[self.start : self.stop]
        self.input_size = self.backbone.size
        self.feature_layers = tuple(self.feature_layers)

    @cached_property
    def identity(self) -> list[object]:
        preprocessing = [
            self.backbone.get_rescaling(),
            self.backbone.weights.bgr,
            self.backbone.shape,
        ]
        runtime = [type(self).__name__, self.dtype]
        return [self.subgraph.compute_fingerprint(), preprocessing, self.feature_layers, runtime]

    @cached_property
    def output_shape(self) -> tuple[int, ...]:
        if self.feature_layers:
            return (sum(map(self.backbone.get_feature_width, self.feature_layers)),)
        return tuple(length or 1 for length in self.subgraph.output.shape)

    def extract(self, batches: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        return (self(np.asarray(inputs)) for inputs in batches)

    @abstractmethod
    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        """Return the float32 features of one batch of any length."""
