"""A small convolutional decoder, from the feature maps of frozen backbones to a grid of logits.

As in a feature pyramid network (Lin et al., 2017), each map is projected onto the level nearest to
its resolution, and each level is added to the next finer one. The coarsest level does most of the
work, since it has the fewest cells.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, BinaryIO, Self

import numpy as np

from finetune._internal.tensorflow_setup import use_float32_policy
from finetune.backbones.architectures.nn import layers, ops
from finetune.backbones.pyramid import FeatureMap, list_slices
from finetune.data.images.geometry import Shape
from finetune.runtimes.onnx_session import FEATURES_NAME, OnnxSession

if TYPE_CHECKING:
    import keras

CELL_SIZE = 16  # the stride of the coarsest level, in input pixels
_LEVELS = {16: (96, 2), 8: (48, 1), 4: (24, 1)}  # stride: (channels, 3x3 convolutions)
_MAX_WIDTH = 96  # the most channels to which a high class count widens a level


@dataclass(frozen=True)
class DecoderHead:
    """Its model is named "head", and maps flattened features to (n, rows, columns, outputs)."""

    model: keras.Model

    @classmethod
    def from_model(cls, model: keras.Model) -> Self:
        return cls(model.get_layer("head"))

    def build_layers(self, features: keras.KerasTensor) -> keras.KerasTensor:
        return self.model(features)

    def predict(self, features: np.ndarray) -> np.ndarray:
        """It uses the weights as they are at the first call."""
        return self._converted.predict(features)

    def write_onnx(self, file: BinaryIO) -> None:
        file.write(self._onnx_model)

    @cached_property
    def _converted(self) -> ConvertedDecoder:
        return ConvertedDecoder(OnnxSession(self._onnx_model))

    @cached_property
    def _onnx_model(self) -> bytes:
        from finetune.backbones.graph import Graph
        from finetune.runtimes.onnx import convert_features

        return convert_features(Graph.from_model(self.model), np.dtype("f4")).SerializeToString()


@dataclass(frozen=True)
class ConvertedDecoder:
    """The predictions of a `DecoderHead`, without TensorFlow."""

    session: OnnxSession

    def predict(self, features: np.ndarray) -> np.ndarray:
        return self.session(features)[FEATURES_NAME]


def measure_scales(features: np.ndarray, maps: Sequence[FeatureMap]) -> list[np.ndarray]:
    """Return the reciprocal of each channel's standard deviation, for each map."""
    scales = []
    for feature_map, columns in zip(maps, list_slices(maps), strict=True):
        values = features[:, columns].reshape(-1, feature_map.shape[-1])
        deviations = values.astype(np.float32).std(0)
        scales.append(1 / (deviations + 0.1 * np.median(deviations) + 1e-6))
    return scales


@use_float32_policy()
def build_decoder(
    maps: Sequence[FeatureMap],
    scales: Sequence[np.ndarray],
    shape: Shape,
    stride: int,
    biases: Sequence[np.ndarray],
    seed: int,
) -> keras.Model:
    """Return an untrained decoder.

    Args:
        maps: The layout of its input.
        scales: The result of `measure_scales`.
        shape: The shape of the image.
        stride: The pixels in a side of one output cell: 4 or 8.
        biases: The initial logits of each group of outputs. Each group has its own pyramid, and
            they divide the channels: the gradients of different losses would compete in one.
    """
    import keras

    random = np.random.default_rng(seed)

    def add_convolution(x: Any, width: int, size: int) -> Any:
        initializer = keras.initializers.HeNormal(int(random.integers(2**31)))
        options = {"padding": "same", "use_bias": False, "kernel_initializer": initializer}
        return layers.BatchNormalization(momentum=0.9)(layers.Conv2D(width, size, **options)(x))

    features = keras.Input((sum(feature_map.length for feature_map in maps),), name="maps")
    strides = [level for level in _LEVELS if level >= stride]
    inputs: dict[int, list[Any]] = {level: [] for level in strides}
    for feature_map, columns, scale in zip(maps, list_slices(maps), scales, strict=True):
        x = feature_map.to_grid(ops.reshape(features[:, columns], (-1, *feature_map.shape)))
        level = min(strides, key=lambda level: abs(math.log(level * x.shape[1] / shape[0])))
        inputs[level].append(layers.Rescaling(scale.tolist())(x))

    def add_pyramid(bias: np.ndarray) -> Any:
        x = None
        for level in strides:
            if sources := [*inputs[level], *([] if x is None else [x])]:
                grid, (width, depth) = (shape[0] // level, shape[1] // level), _LEVELS[level]
                # Fewer channels than classes would limit the rank of the logits.
                width = max(width // len(biases), min(len(bias), _MAX_WIDTH))
                x = _build_level(sources, grid, width, depth, add_convolution)
        initializer = keras.initializers.RandomNormal(0, 0.01, int(random.integers(2**31)))
        logits = (output_layer := layers.Conv2D(len(bias), 1, kernel_initializer=initializer))(x)
        output_layer.bias.assign(bias)
        return logits

    logits = [*map(add_pyramid, biases)]
    output = layers.Concatenate()(logits) if logits[1:] else logits[0]
    return keras.Model(features, output, name="head")


def _build_level(
    sources: list[Any], grid: Shape, width: int, depth: int, add_convolution: Callable[..., Any]
) -> Any:
    projections = [add_convolution(source, width, 1) for source in sources]
    terms = [y if y.shape[1:3] == grid else layers.Resizing(*grid)(y) for y in projections]
    x = layers.ReLU()(layers.Add()(terms) if terms[1:] else terms[0])
    for _ in range(depth):
        x = layers.ReLU()(x + add_convolution(x, width, 3))
    return x
