"""Backbones under one head, and the model of built-in Keras layers that they are saved as."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from finetune._internal.layer_spec import LayerSpec, apply_layers
from finetune._internal.tensorflow_setup import use_float32_policy
from finetune.artifacts.metadata import BackboneMetadata
from finetune.backbones.backbone import Backbone, LazyBackbone
from finetune.backbones.pooling import FeatureLayer, compute_features
from finetune.data.images.geometry import PAD_COLOR, Geometry, Shape
from finetune.heads.base import TaskHead
from finetune.heads.ood import OODHead
from finetune.tasks.base import Calibration, Task

if TYPE_CHECKING:
    import keras

    from finetune.backbones.graph import Graph


@dataclass(frozen=True)
class Branch:
    """A backbone, and the features that the head takes from it."""

    name: str
    backbone: Backbone
    feature_layers: tuple[FeatureLayer, ...]

    @classmethod
    def from_model(
        cls, load_model: Callable[[], keras.Model], metadata: BackboneMetadata
    ) -> Branch:
        """Return a branch of a saved model, which is loaded when the branch's graph is read."""
        backbone = LazyBackbone(
            lambda: _read_graph(load_model(), metadata.name), metadata.weights, metadata.shape
        )
        feature_layers = tuple(FeatureLayer(*pair) for pair in metadata.feature_layers)
        return cls(metadata.name, backbone, feature_layers)

    @property
    def width(self) -> int:
        return sum(map(self.backbone.get_feature_width, self.feature_layers))

    def build_model(self) -> keras.Model:
        """Return a model from images of the backbone's size to each feature layer's features."""
        import keras

        pixels = keras.Input((*self.backbone.shape, 3), name="pixels")
        x = self.backbone.build_normalization(pixels)
        features = compute_features(self.backbone.graph, self.feature_layers, x)
        for layer in self.backbone.graph.layers:
            layer.trainable = True
        return keras.Model(pixels, features, name=self.name)


@dataclass(frozen=True)
class Network:
    """The head reads the features of all branches, concatenated in order."""

    task: Task
    branches: tuple[Branch, ...]
    head: TaskHead
    ood_head: OODHead | None = None  # a finished run has it, from format 2
    int8_margin: float | None = None  # int8 may change a prediction with a smaller margin

    def calibrate(self, calibration: Calibration) -> Network:
        task, scale, shift = calibration
        margin = self.int8_margin and self.int8_margin * float(np.abs(scale).max())
        return replace(self, task=task, head=self.head.rescale(scale, shift), int8_margin=margin)

    @use_float32_policy()
    def build_head_model(self) -> keras.Model:
        """Return the head alone, as a model from features (n, d) to logits."""
        import keras

        grid = self.branches[0].backbone.graph.output.shape[:-1] if self.task.is_dense else ()
        features = keras.Input((*grid, sum(branch.width for branch in self.branches)))
        return keras.Model(features, self.head.build_layers(features))

    @use_float32_policy()
    def build_model(self, geometry: Geometry) -> keras.Model:
        """Return the saved model: from RGB images of any size, 0-255, to the task's outputs."""
        import keras

        images = keras.Input((None, None, 3), name="images")
        x, pooled = apply_layers(describe_preprocessing(geometry), images), []
        for branch in self.branches:
            shrinking = describe_shrinking(branch.name, branch.backbone.shape, geometry)
            pooled += keras.tree.flatten(branch.build_model()(apply_layers(shrinking, x)))
        features = keras.layers.Concatenate(name="features")(pooled) if pooled[1:] else pooled[0]
        outputs = self.task.build_activation(self.head.build_layers(features))
        return keras.Model(images, outputs, name="classifier")


def _read_graph(model: keras.Model, branch_name: str) -> Graph:
    """Return a branch's backbone. In format 1, its layers were not nested."""
    import keras

    from finetune.backbones.graph import Graph

    nested = {layer.name: layer for layer in model.layers if isinstance(layer, keras.Model)}
    branch_model = nested.get(branch_name, model)
    features = branch_model.outputs[0] if nested else model.get_layer("head").input
    graph = Graph.from_model(keras.Model(branch_model.inputs, features))
    return graph[graph.find_split_index("normalised") :]


def describe_preprocessing(geometry: Geometry) -> list[LayerSpec]:
    """Return the layers from images of any size to those of `geometry.shape`."""
    resizing = {
        "height": geometry.resized_shape[0],
        "width": geometry.resized_shape[1],
        "interpolation": geometry.interpolation,
        "crop_to_aspect_ratio": geometry.fit == "crop",
        "pad_to_aspect_ratio": geometry.fit == "pad",
        "fill_value": PAD_COLOR,
        "antialias": True,
    }
    return [
        LayerSpec("Resizing", resizing | {"name": "resized"}),
        LayerSpec("Cropping2D", {"cropping": geometry.margin, "name": "centre_crop"}),
        # Bicubic interpolation overshoots, which 8-bit images cannot.
        LayerSpec("ReLU", {"max_value": 255.0, "name": "clipped"}),
    ]


def describe_shrinking(branch_name: str, shape: Shape, geometry: Geometry) -> list[LayerSpec]:
    """Return the layers, if any, from the images of `geometry` to a branch's input of `shape`."""
    config = {"height": shape[0], "width": shape[1], "name": f"{branch_name}_shrunk"}
    return [LayerSpec("Resizing", config)] if shape != geometry.shape else []
