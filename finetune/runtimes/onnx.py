"""The feature extractor that uses ONNX Runtime, in float32 on the CPU."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO

import keras
import numpy as np
import onnx

from finetune._internal.tensorflow_setup import disable_tf32, use_float32_policy
from finetune.backbones.backbone import Backbone
from finetune.backbones.graph import Call, Graph
from finetune.backbones.pooling import FeatureLayer, compute_features
from finetune.errors import create_unknown_value_error
from finetune.runtimes.base import UnsupportedLayerError
from finetune.runtimes.calibration import create_synthetic_images
from finetune.runtimes.onnx_layers import convert_graph
from finetune.runtimes.onnx_session import FEATURES_NAME, OnnxSession
from finetune.runtimes.onnx_writer import write_model
from finetune.runtimes.rewrites import is_per_channel
from finetune.runtimes.subgraph import SubgraphExtractor


class OnnxExtractor(SubgraphExtractor):
    """Converts the subgraph once for each shape and dtype of its inputs."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.dtype != "float32":
            raise create_unknown_value_error("precision for onnx", self.dtype, ["float32"])
        self._sessions: dict[object, OnnxSession] = {}

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        if (key := (inputs.shape[1:], inputs.dtype)) not in self._sessions:
            model = convert_features(self.build_graph(inputs.shape[1:]), inputs.dtype)
            self._sessions[key] = OnnxSession(model.SerializeToString())
        return self._sessions[key](inputs)[FEATURES_NAME]

    @use_float32_policy()
    def build_graph(self, input_shape: tuple[int, ...]) -> Graph:
        x = inputs = keras.Input(input_shape)
        if not self.start:
            is_larger = input_shape[0] > self.input_size
            x = keras.layers.Resizing(*self.backbone.shape)(x) if is_larger else x
            x = self.backbone.build_normalization(x)
        if self.feature_layers:
            graph, layers = self.backbone.graph, self.feature_layers
            x = keras.ops.concatenate(compute_features(graph, layers, x, start=self.start), 1)
        else:
            x = self.subgraph.run(x, _apply_at_any_size)
        return Graph.from_model(keras.Model(inputs, x))


def _apply_at_any_size(call: Call, args: tuple, kwargs: dict) -> Any:
    """A LayerScale is built for one size of feature map, so a smaller view needs a copy of it."""
    op = call.op
    if is_per_channel(op) and args[0].shape[1:] != call.inputs[0].shape:
        op = keras.layers.EinsumDense(op.equation, args[0].shape[1:], bias_axes=op.bias_axes)
        op.build(args[0].shape)
        op.set_weights(call.op.get_weights())
    return op(*args, **kwargs)


def write_feature_model(
    backbone: Backbone, feature_layers: Sequence[FeatureLayer], file: BinaryIO, is_verified: bool
) -> None:
    """Write the model of `OnnxBranch`, or raise `UnsupportedLayerError`."""
    extractor = OnnxExtractor(backbone, "float32", feature_layers=feature_layers)
    size = backbone.size + 1  # any larger size adds the resizing, whose input size is arbitrary
    graph = extractor.build_graph((size, size, 3))
    model = convert_features(graph, np.dtype("u1"))
    _, height, width, _ = model.graph.input[0].type.tensor_type.shape.dim
    height.dim_param, width.dim_param = "height", "width"
    write_model(model, file)
    del model
    if is_verified:
        file.flush()
        pixels = create_synthetic_images(2, size)
        with disable_tf32():
            expected = np.asarray(graph.run(pixels.astype(np.float32)))
        actual = OnnxSession(Path(file.name))(pixels)[FEATURES_NAME]
        if not np.allclose(actual, expected, 1e-3, 1e-4 * np.abs(expected).mean()):
            raise UnsupportedLayerError("the ONNX model's features differ from those of Keras.")


def convert_features(graph: Graph, input_dtype: np.dtype) -> onnx.ModelProto:
    return convert_graph(graph, {FEATURES_NAME: graph[len(graph) :]}, input_dtype)
