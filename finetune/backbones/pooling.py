"""Pooled features from several depths. Saved runs refer to poolings by name: never change one."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from finetune.backbones.architectures.nn import ops

if TYPE_CHECKING:
    from finetune.backbones.graph import Graph

DEPTH_COUNT = 6
_MAX_GRID_FEATURES = 6144  # for one block


class FeatureLayer(NamedTuple):
    """A block's output, pooled to a vector. The pooling "output" is the backbone's final output."""

    block: str
    pooling: str  # output, mean, deviation, token (a transformer's first), grid2 to grid4, flatten


OUTPUT_LAYER = FeatureLayer("", "output")


class FeatureGroup(NamedTuple):
    """Feature layers that share one scale in the linear probe, and the prior of that scale."""

    name: str
    feature_layers: tuple[FeatureLayer, ...]
    prior: float


def get_map_shapes(graph: Graph) -> dict[str, Any]:
    """Return the output shape of each block whose output is a feature map of a known shape."""
    shapes = {name: graph[:end].output.shape for name, end in graph.blocks.items()}
    return {name: shape for name, shape in shapes.items() if len(shape) > 1 and all(shape)}


def select_feature_groups(graph: Graph) -> list[FeatureGroup]:
    """A channel's standard deviation captures texture, and its means on a grid capture position."""
    shapes = get_map_shapes(graph)
    # Skip the first block, whose output is little more than the pixels.
    indices = {round((len(shapes) - 1) * n / DEPTH_COUNT) for n in range(1, DEPTH_COUNT + 1)}
    blocks = [name for index, name in enumerate(shapes) if index in indices]
    early, late = blocks[: len(blocks) // 2], blocks[len(blocks) // 2 :]
    grids = {block: _choose_grid_size(shapes[block]) for block in blocks[1:4:2]}
    with_tokens = [block for block in blocks if _has_class_token(shapes[block])]
    groups = [
        ("output", [OUTPUT_LAYER], 0.5),
        ("early means", [FeatureLayer(block, "mean") for block in early], 0.2),
        ("late means", [FeatureLayer(block, "mean") for block in late], 0.3),
        ("early deviations", [FeatureLayer(block, "deviation") for block in early], 0.2),
        ("late deviations", [FeatureLayer(block, "deviation") for block in late], 0.2),
        ("class tokens", [FeatureLayer(block, "token") for block in with_tokens], 0.2),
        ("grid", [FeatureLayer(block, f"grid{n}") for block, n in grids.items() if n > 1], 0.3),
    ]
    return [FeatureGroup(name, tuple(layers), prior) for name, layers, prior in groups if layers]


def get_feature_width(graph: Graph, layer: FeatureLayer) -> int:
    *lengths, channels = (n or 0 for n in graph[: get_split_index(graph, layer)].output.shape)
    if layer.pooling == "flatten":
        return math.prod(lengths) * channels
    return channels * (int(layer.pooling[-1]) ** 2 if layer.pooling.startswith("grid") else 1)


def compute_features(
    graph: Graph,
    feature_layers: Sequence[FeatureLayer],
    x: Any,
    run: Callable = lambda subgraph, x: subgraph.run(x),
    start: int = 0,
) -> list[Any]:
    """Return a float32 tensor of shape (n, width) for each feature layer.

    Args:
        graph: The backbone's graph. It runs once, and only up to the last feature layer.
        feature_layers: The outputs to pool, in the order of the result.
        x: Normalized images of shape (n, size, size, 3), symbolic or concrete.
        run: Executes each subgraph, as `run(subgraph, x)`.
        start: The split index to start from. Above 0, `x` is the feature map at that index.
    """
    ends = {layer: get_split_index(graph, layer) for layer in feature_layers}
    features: dict[FeatureLayer, Any] = {}
    for end in sorted({*ends.values()}):
        x, start = run(graph[start:end], x), end
        y = x if x.dtype == "float32" else ops.cast(x, "float32")
        features |= {layer: _pool_tensor(y, layer.pooling) for layer in ends if ends[layer] == end}
    return [features[layer] for layer in feature_layers]


def to_feature_map(x: Any) -> Any:
    """Lay out a transformer's patch tokens as (n, size, size, channels); keep feature maps."""
    if len(x.shape) == 4:
        return x
    size = math.isqrt(x.shape[1])
    return ops.reshape(x[:, x.shape[1] - size * size :], (-1, size, size, x.shape[-1]))


def _pool_tensor(x: Any, pooling: str) -> Any:
    if pooling == "output":
        return x
    if pooling == "token":
        return x[:, 0]
    if pooling == "flatten":
        return ops.reshape(x, (-1, math.prod(x.shape[1:])))
    x = to_feature_map(x)
    if pooling == "mean":
        return ops.mean(x, (1, 2))
    if pooling == "deviation":
        centered = x - ops.mean(x, (1, 2), keepdims=True)
        return ops.sqrt(ops.mean(ops.square(centered), (1, 2)) + 1e-12)
    grid_size = int(pooling[-1])
    strides = tuple(length // grid_size for length in x.shape[1:3])
    window = tuple(length - (grid_size - 1) * (length // grid_size) for length in x.shape[1:3])
    means = ops.average_pool(x, window, strides, data_format="channels_last")
    return ops.reshape(means, (-1, grid_size**2 * x.shape[-1]))


def get_split_index(graph: Graph, layer: FeatureLayer) -> int:
    return graph.blocks[layer.block] if layer.block else len(graph)


def _has_class_token(shape: Sequence[int]) -> bool:
    return len(shape) == 2 and math.isqrt(shape[0]) ** 2 < shape[0]


def _choose_grid_size(shape: Sequence[int]) -> int:
    map_size = min(shape[:2]) if len(shape) == 3 else math.isqrt(shape[0])
    return min(4, map_size, math.isqrt(_MAX_GRID_FEATURES // shape[-1]))
