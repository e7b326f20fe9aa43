"""Saliency maps: which positions of an image contribute to an output.

The head is linear, so its score is a sum over the feature layers. Each term is attributed to the
nearest earlier feature map x (h, w, c) as a = gradient * (x - mean of x over h and w). The maps are
rectified separately and then added, as in LayerCAM (Jiang et al., 2021), since negative
attributions at one depth would otherwise cancel positive ones at another.
"""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from finetune._internal.tensorflow_setup import disable_tf32
from finetune.artifacts.network import Branch, Network
from finetune.backbones.graph import Graph
from finetune.backbones.pooling import FeatureLayer, compute_features, to_feature_map
from finetune.data.images.geometry import PAD_COLOR
from finetune.errors import FinetuneError
from finetune.runtimes.folding import FoldedGraph

_BATCH_SIZE = 8  # the last image of each batch is a blank baseline
_MAP_SIZE = 56
_BLUR_SIGMA = 0.06  # a fraction of the map's size. Early layers respond to single, noisy edges.
# The weight of sum(relu(a)) beside relu(sum(a)) over the channels. Without it, the background
# would outscore a subject whose class the model recognizes mostly by absent features.
_CHANNEL_WEIGHT = 0.35


class Saliency:
    """A function from uint8 images (n, size, size, 3) to each one's logits and saliency map.

    Args:
        compute_weights: Maps logits (n, outputs) to the weights of their sum that is explained.
        is_signed: Whether negative attributions count too.
    """

    def __init__(
        self, network: Network, compute_weights: Callable[[np.ndarray], np.ndarray], is_signed: bool
    ) -> None:
        self._branches, self._head = network.branches, network.build_head_model()
        self._compute_weights, self._rectify = compute_weights, tf.abs if is_signed else tf.nn.relu
        size = max(branch.backbone.size for branch in network.branches)
        spec = tf.TensorSpec((_BATCH_SIZE, size, size, 3), tf.uint8)
        self._step = tf.function(self._build_graph, autograph=False).get_concrete_function(spec)

    def __call__(self, pixels: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        results: list[tuple[np.ndarray, np.ndarray]] = []
        with disable_tf32():
            for offset in range(0, len(pixels), _BATCH_SIZE - 1):
                images = pixels[offset : offset + _BATCH_SIZE - 1]
                batch = np.full((_BATCH_SIZE, *images.shape[1:]), PAD_COLOR, np.uint8)
                batch[: len(images)] = images
                logits, layer_maps = self._step(tf.constant(batch))
                heatmaps = np.sum([_resample_maps(maps.numpy()) for maps in layer_maps], 0)
                results += zip(logits.numpy()[: len(images)], heatmaps, strict=False)
        return results

    def _build_graph(self, pixels: tf.Tensor) -> tuple[tf.Tensor, list[tf.Tensor]]:
        pairs = [pair for branch in self._branches for pair in _trace_branch(branch, pixels)]
        logits = self._head(tf.concat([features for features, _ in pairs], 1))
        weights = tf.numpy_function(self._compute_weights, [logits], tf.float32)
        gradients = tf.gradients(logits, [x for x, _ in pairs], tf.reshape(weights, logits.shape))
        maps = []
        for (features, source), feature_gradient in zip(pairs, gradients, strict=True):
            gradient = to_feature_map(tf.gradients(features, source, feature_gradient)[0])
            x = to_feature_map(source)
            x -= x[-1:]  # the baseline's activations come from padding and position alone
            attributions = gradient * (x - tf.reduce_mean(x, (1, 2), True))
            total = self._rectify(tf.reduce_sum(attributions, -1))
            maps.append(total + _CHANNEL_WEIGHT * tf.reduce_sum(self._rectify(attributions), -1))
        return logits, maps


def _trace_branch(branch: Branch, pixels: tf.Tensor) -> list[tuple[tf.Tensor, tf.Tensor]]:
    """Return each feature layer's features, with the feature map that they are attributed to."""
    backbone, graph, layers = branch.backbone, branch.backbone.graph, branch.feature_layers
    unpooled = [FeatureLayer(_find_source_block(graph, layer), "output") for layer in layers]
    x = backbone.normalize_pixels(tf.image.resize(pixels, (backbone.size, backbone.size)))
    outputs = compute_features(
        graph, [*layers, *unpooled], x, lambda g, y: FoldedGraph(g, "float32", True)(y)
    )
    # A copy has only the head's gradient, even if later feature layers are computed from it too.
    return list(zip(map(tf.identity, outputs[: len(layers)]), outputs[len(layers) :], strict=True))


def _find_source_block(graph: Graph, layer: FeatureLayer) -> str:
    """Return the layer's block or, for a class token or the output, the last map that feeds it."""
    if layer.pooling not in ("token", "output"):
        return layer.block
    stop = graph.blocks[layer.block] if layer.block else len(graph)
    shapes = {name: graph[:end].output.shape for name, end in graph.blocks.items() if end <= stop}
    if not (names := [name for name, shape in shapes.items() if {*shape[:-1]} - {1}]):
        raise FinetuneError("this model has no feature map, so it has no saliency map.")
    # A class token attends to the patches as they were before its block.
    return names[-2] if len(shapes[names[-1]]) == 2 and len(names) > 1 else names[-1]


def _resample_maps(maps: np.ndarray) -> np.ndarray:
    """Blur maps (n, h, w) onto a common grid, where a coarse map weighs as much as a fine one."""

    def build_kernel(length: int) -> np.ndarray:
        centers = (np.arange(_MAP_SIZE)[:, None] + 0.5) / _MAP_SIZE
        distances = centers - (np.arange(length) + 0.5) / length
        kernel = np.exp(-0.5 * (distances / max(_BLUR_SIGMA, 0.5 / length)) ** 2)
        return kernel / kernel.sum(0).max()

    return build_kernel(maps.shape[1]) @ maps @ build_kernel(maps.shape[2]).T
