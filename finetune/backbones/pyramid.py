"""A backbone whose output is its feature maps at several depths, for the dense tasks.

The result is again a graph with one input and one output, so that the runtimes, the saved model
and the exports treat it as any other backbone.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

from finetune._internal.tensorflow_setup import use_float32_policy
from finetune.backbones.architectures.nn import layers, ops
from finetune.backbones.backbone import Backbone, build_backbone
from finetune.backbones.hub import Checkpoint
from finetune.backbones.pooling import OUTPUT_LAYER, FeatureGroup
from finetune.data.images.geometry import Shape
from finetune.errors import FinetuneError

if TYPE_CHECKING:
    from finetune.backbones.graph import Graph

_TRANSFORMER_DEPTHS = (0.5, 0.75, 1)  # fractions of its blocks


class Pyramid(NamedTuple):
    """The input of a dense task's backbone, and the feature maps that it returns.

    With a `stride`, the output is one vector: every map down to that stride, flattened. Without
    one, it is a grid of unit-length patch embeddings from the middle of the backbone.
    """

    shape: Shape
    stride: int | None = None
    tiles: Shape = (1, 1)  # attention is quadratic, so a transformer sees a large input in tiles

    @property
    def tile_shape(self) -> Shape:
        return self.shape[0] // self.tiles[0], self.shape[1] // self.tiles[1]


class FeatureMap(NamedTuple):
    shape: tuple[int, ...]  # of a block's output for one tile: a map, or a transformer's tokens
    grid: tuple[int, ...]  # the rows and columns of one tile
    tiles: tuple[int, ...]

    @property
    def length(self) -> int:
        """The number of its values in the flattened output."""
        return math.prod((*self.tiles, *self.shape))

    def to_grid(self, x: Any) -> Any:
        """Join the block's outputs (n * tiles, *shape) into a map (n, rows, columns, channels)."""
        (rows, columns), (height, width), channels = self.tiles, self.grid, self.shape[-1]
        if len(self.shape) == 2:  # the class token precedes the patches
            x = layers.Cropping1D((self.shape[0] - height * width, 0))(x)
        if rows * columns > 1:
            x = ops.reshape(x, (-1, rows, columns, height, width * channels))
            x = layers.Permute((1, 3, 2, 4))(x)
        return ops.reshape(x, (-1, rows * height, columns * width, channels))


@dataclass
class PyramidBackbone(Backbone):
    maps: tuple[FeatureMap, ...]  # by increasing depth
    tail: Graph  # the blocks from the last map but one to the last, which fine-tuning trains

    @cached_property
    def feature_groups(self) -> list[FeatureGroup]:
        return [FeatureGroup("output", (OUTPUT_LAYER,), 1)]


def list_slices(maps: Sequence[FeatureMap]) -> list[slice]:
    """Return the columns of each map in the flattened output."""
    return [slice(*ends) for ends in pairwise(accumulate((m.length for m in maps), initial=0))]


@use_float32_policy()
def build_pyramid(backbone: Backbone, pyramid: Pyramid) -> PyramidBackbone:
    """Return a backbone that shares the layers of `backbone`, whose input is one tile."""
    import keras

    from finetune.backbones.graph import Graph

    graph, inputs = backbone.graph, keras.Input((*pyramid.shape, 3))
    ends = _select_split_indices(graph, pyramid.stride)
    x, maps, outputs = _split_into_tiles(inputs, pyramid), [], []
    for start, end in pairwise([0, *ends]):
        outputs.append(x := graph[start:end].run(x))
        shapes = (call.outputs[0].shape for call in reversed(graph.calls[:end]))
        grid: Any = next(shape[:2] for shape in shapes if len(shape) == 3)
        maps.append(FeatureMap(x.shape[1:], grid, pyramid.tiles))
    if pyramid.stride:
        rows = [ops.reshape(y, (-1, m.length)) for y, m in zip(outputs, maps, strict=True)]
        output = ops.concatenate(rows, 1)
    else:
        output = _embed_patches(outputs, maps)
    return PyramidBackbone(
        Graph.from_model(keras.Model(inputs, output)),
        backbone.weights,
        tuple(maps),
        graph[ends[-2] : ends[-1]],
    )


def build_pretrained_pyramid(checkpoint: Checkpoint, pyramid: Pyramid) -> PyramidBackbone:
    height, width = pyramid.tile_shape
    return build_pyramid(build_backbone(checkpoint, height, width=width), pyramid)


def _select_split_indices(graph: Graph, stride: int | None) -> list[int]:
    """Return the ends of a transformer's later blocks, or of the last block at each resolution."""
    shapes: dict[int, Any] = {end: graph[:end].output.shape for end in graph.blocks.values()}
    if tokens := [end for end, shape in shapes.items() if len(shape) == 2]:
        ends = [tokens[round((len(tokens) - 1) * depth)] for depth in _TRANSFORMER_DEPTHS]
    else:
        by_height = {shape[0]: end for end, shape in shapes.items() if len(shape) == 3}
        max_height = 1.5 * (graph.input.shape[0] or 0) / (stride or 8)
        ends = [end for height, end in by_height.items() if height <= max_height]
        ends = ends if len(ends) > 1 else [*by_height.values()][-2:]
    if len(ends := sorted({*ends})) < 2:
        raise FinetuneError("this task needs a model with feature maps at two or more depths.")
    return ends if stride else ends[:2]  # the last blocks describe the object, not its surface


def _split_into_tiles(images: Any, pyramid: Pyramid) -> Any:
    (rows, columns), (height, width) = pyramid.tiles, pyramid.tile_shape
    if rows * columns == 1:
        return images
    x = layers.Permute((1, 3, 2, 4))(ops.reshape(images, (-1, rows, height, columns, width * 3)))
    return ops.reshape(x, (-1, height, width, 3))


def _embed_patches(outputs: Sequence[Any], maps: Sequence[FeatureMap]) -> Any:
    """Join the two centered maps on the finer grid, each with the same weight."""
    embeddings: list[Any] = []
    for output, feature_map in zip(outputs, maps, strict=True):
        x = feature_map.to_grid(output)
        if len(feature_map.shape) == 3:  # a convolution's receptive field is small
            x = layers.AveragePooling2D(3, 1, "same")(x)
        if embeddings and x.shape[1:3] != embeddings[0].shape[1:3]:
            x = layers.Resizing(*embeddings[0].shape[1:3])(x)
        embeddings.append(_normalize_length(x - ops.mean(x, -1, keepdims=True)))
    # A transformer's blocks share one space, so their sum is as good and half as wide.
    is_transformer = len(maps[0].shape) == 2
    return _normalize_length(
        ops.add(*embeddings) if is_transformer else ops.concatenate(embeddings, -1)
    )


def _normalize_length(x: Any) -> Any:
    return x / ops.sqrt(ops.sum(ops.square(x), -1, keepdims=True) + 1e-12)
