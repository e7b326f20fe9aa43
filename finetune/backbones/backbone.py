"""A backbone: a graph from a normalized image to pooled features, and its weights' metadata."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from finetune._internal.tensorflow_setup import load_tensorflow, use_float32_policy
from finetune.backbones import pooling
from finetune.backbones.architectures import ARCHITECTURES
from finetune.backbones.architectures.nn import layers, ops
from finetune.backbones.hub import Checkpoint
from finetune.config.schema import Weights
from finetune.data.images.geometry import Shape
from finetune.errors import FinetuneError

if TYPE_CHECKING:
    import keras
    import tensorflow as tf

    from finetune.backbones.graph import Graph


@dataclass
class Backbone:
    graph: Graph
    weights: Weights  # their source, and the preprocessing that they expect

    @property
    def size(self) -> int:
        return self.shape[0]

    @property
    def shape(self) -> Shape:
        height, width = (int(length or 0) for length in self.graph.input.shape[:2])
        return height, width

    @cached_property
    def feature_groups(self) -> list[pooling.FeatureGroup]:
        return pooling.select_feature_groups(self.graph)

    @property
    def feature_layers(self) -> tuple[pooling.FeatureLayer, ...]:
        """All the feature layers that a linear probe reads."""
        return tuple(layer for group in self.feature_groups for layer in group.feature_layers)

    def get_feature_width(self, layer: pooling.FeatureLayer) -> int:
        return pooling.get_feature_width(self.graph, layer)

    def get_rescaling(self) -> tuple[list[float], list[float]]:
        """Return the per-channel scale and offset that compute (pixels / 255 - mean) / std."""
        mean, std = np.array(self.weights.mean), np.array(self.weights.std)
        return (1 / (255 * std)).tolist(), (-mean / std).tolist()

    def normalize_pixels(self, pixels: tf.Tensor) -> tf.Tensor:
        """Map RGB pixels from 0 to 255, of shape (n, height, width, 3), to the graph's input."""
        import tensorflow as tf

        pixels = tf.cast(pixels[..., ::-1] if self.weights.bgr else pixels, tf.float32)
        # Broadcasting over three channels is several times slower than over whole rows.
        scale, offset = np.tile(self.get_rescaling(), pixels.shape[2]).astype("f4")
        rows = tf.reshape(pixels, (-1, len(scale))) * scale + offset
        return tf.reshape(rows, (-1, *pixels.shape[1:]))

    def build_normalization(self, pixels: keras.KerasTensor) -> keras.KerasTensor:
        """Apply the same normalization with built-in Keras layers, which can be saved."""
        pixels = ops.flip(pixels, -1) if self.weights.bgr else pixels
        return layers.Rescaling(*self.get_rescaling(), name="normalised")(pixels)

    @use_float32_policy()
    def build_model(self, name: str) -> keras.Model:
        """Build a standalone model from pixels (0 to 255) to pooled features."""
        import keras

        pixels = keras.Input(self.graph.input.shape, name="pixels")
        return keras.Model(pixels, self.graph.run(self.build_normalization(pixels)), name=name)


class LazyBackbone(Backbone):
    """It builds its graph, and so loads TensorFlow, only when that is first read."""

    def __init__(self, build_graph: Callable[[], Graph], weights: Weights, shape: Shape) -> None:
        self._build_graph, self.weights, self._shape = build_graph, weights, shape

    @property
    def shape(self) -> Shape:
        return self._shape

    @cached_property
    def graph(self) -> Graph:  # type: ignore[override]
        load_tensorflow()
        return self._build_graph()


@use_float32_policy()
def build_architecture(checkpoint: Checkpoint, size: int, width: int | None = None) -> keras.Model:
    """Build the checkpoint's model, with zero kernels. Without `width`, its input is square."""
    import keras

    step, min_size, source = checkpoint.size_step, checkpoint.min_size, checkpoint.weights.source
    if size < min_size:
        raise FinetuneError(f"model.size must be {min_size} or more for {source}, not {size}.")
    if size % step:
        raise FinetuneError(
            f"model.size must be a multiple of {step} for {source}, such as {size - size % step}."
        )
    inputs = keras.Input((size, width or size, 3), name="normalised_image")
    features = ARCHITECTURES[checkpoint.family].build(inputs, **checkpoint.options)
    return keras.Model(inputs, features, name=checkpoint.family)


def build_backbone(
    checkpoint: Checkpoint, size: int, seed: int | None = None, width: int | None = None
) -> Backbone:
    """With a `seed`, the weights are random and the checkpoint's files are not read."""
    import keras

    from finetune.backbones.graph import Graph
    from finetune.backbones.loading import load_weights

    with keras.StatelessScope():
        model = build_architecture(checkpoint, size, width)
        if seed is None:
            load_weights(model, checkpoint)
    backbone = Backbone(Graph.from_model(model), checkpoint.weights)
    if seed is not None:
        randomize_weights(backbone, seed)
    return backbone


def randomize_weights(backbone: Backbone, seed: int) -> None:
    """Initialize for training from scratch: He-normal kernels, unit scales and zero biases."""
    rng = np.random.default_rng(seed)
    for layer in backbone.graph.layers:
        for weight in layer.weights:
            if weight.name.endswith("kernel") and len(weight.shape) > 1:
                is_depthwise = isinstance(layer, layers.DepthwiseConv2D)
                fan_in = math.prod(weight.shape[:2] if is_depthwise else weight.shape[:-1])
                weight.assign(rng.standard_normal(weight.shape, "f4") * math.sqrt(2 / fan_in))
            elif weight.name in ("kernel", "gamma", "moving_variance"):
                weight.assign(np.ones(weight.shape, "f4"))
            elif weight.name in ("bias", "beta", "moving_mean"):
                weight.assign(np.zeros(weight.shape, "f4"))
    for layer in _find_residual_batchnorms(backbone.graph):
        layer.gamma.assign(np.zeros(layer.gamma.shape, "f4"))
    backbone.weights = replace(backbone.weights, source="random", revision=None, licence="none")


def _find_residual_batchnorms(graph: Graph) -> Iterator[keras.Layer]:
    """Yield each BatchNorm that ends a residual branch, which is the deeper input of an Add.

    With its scale at zero, a block starts as the identity, and deep networks train much faster
    (Goyal et al., 2017).
    """
    depths = {graph.input: 0}
    producers: dict[object, object] = {}
    for call in graph.calls:
        deepest = max(call.inputs, key=depths.__getitem__)
        depths |= dict.fromkeys(call.outputs, depths[deepest] + 1)
        producers |= dict.fromkeys(call.outputs, call.op)
        layer = producers.get(deepest) if isinstance(call.op, layers.Add) else None
        if isinstance(layer, layers.BatchNormalization) and layer.scale:
            yield layer
