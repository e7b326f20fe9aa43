"""Splitting and folding arbitrary Keras graphs, and loading custom backbones."""

import sys

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers

import finetune
from finetune import FinetuneError
from finetune.backbones.graph import Graph
from finetune.backbones.references import create_test_pattern
from finetune.runtimes.folding import FoldedGraph
from tests.helpers import create_class_directories


def add_shared_conv(x):
    conv = layers.Conv2D(4, 1)
    return conv(conv(x))


def add_branching_conv(x):
    """The convolution has a second consumer, so its BatchNorm cannot be folded into it."""
    y = layers.Conv2D(4, 1)(x)
    return layers.BatchNormalization()(y) + y


MODULES = {
    "conv": lambda x: layers.Conv2D(4, 3, padding="same")(x),
    "conv relu": lambda x: layers.Conv2D(4, 1, activation="relu")(x),
    "dilated": lambda x: layers.Conv2D(4, 3, padding="same", dilation_rate=2)(x),
    "depthwise": lambda x: layers.DepthwiseConv2D(3, padding="same", use_bias=False)(x),
    "dense": lambda x: layers.Dense(4, "gelu")(x),
    "batchnorm": lambda x: layers.BatchNormalization(scale=False)(x),
    "layernorm": lambda x: layers.LayerNormalization()(x),
    "dropout": lambda x: layers.Dropout(0.5)(x),
    "residual": lambda x: x + layers.BatchNormalization()(layers.Conv2D(4, 1)(x)),
    "shared": add_shared_conv,
    "nested": lambda x: keras.Sequential([layers.Conv2D(4, 1), layers.BatchNormalization()])(x),
    "branching": add_branching_conv,
}


@settings(max_examples=25)
@given(st.lists(st.sampled_from(sorted(MODULES)), min_size=1, max_size=5))
def test_splitting_and_folding_preserve_the_output(module_names):
    x = inputs = keras.Input((6, 6, 4))
    for name in module_names:
        x = MODULES[name](x)
    model, rng = keras.Model(inputs, x), np.random.default_rng(0)
    for weight in model.weights:
        weight.assign(rng.uniform(0.3 if "variance" in weight.name else -1, 1, weight.shape))
    images, graph = rng.normal(size=(2, 6, 6, 4)).astype("f4"), Graph.from_model(model)
    for index in graph.split_indices:
        prefix, tail = graph[:index], graph[index:]
        outputs = FoldedGraph(tail, "float32")(FoldedGraph(prefix, "float32")(images))
        np.testing.assert_allclose(outputs, model(images), rtol=1e-3, atol=1e-3)
        assert not {*map(id, prefix.weights)} & {*map(id, tail.weights)}


def test_split_index_is_found_by_block_name_or_count(tiny_model_overrides):
    graph = Graph.from_model(finetune.backbone("keras", tiny_model_overrides[1:]))
    assert list(graph.blocks) == ["one", "two", "joined", "four"]
    by_name, from_start, from_end = map(graph.find_split_index, ("two", "2", "-2"))
    assert by_name == from_start == from_end
    with pytest.raises(FinetuneError, match="one, two, joined, four"):
        graph.find_split_index("three")


@pytest.mark.parametrize("name", ["MobileNetV2", "MobileNetV3Small", "VGG16"])
def test_application_input_is_normalized_exactly_once(tmp_path, name):
    build = getattr(keras.applications, name)
    model = build(include_top=False, weights=None, input_shape=(32, 32, 3))
    for weight in model.weights:
        if weight.name == "gamma":  # otherwise a random network's activations vanish
            weight.assign(weight * 2.5)
    model.save_weights(path := tmp_path / "a.weights.h5")
    image = create_test_pattern(32)[None].astype("f4")
    backbone = finetune.backbone(
        "keras", [f"model.application={name}", f"model.weights={path}", "model.size=32"]
    )
    expected = np.mean(model(sys.modules[build.__module__].preprocess_input(image.copy())), (1, 2))
    assert np.linalg.norm(backbone(image) - expected) < 1e-3 * np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("create_first_layer", "message"),
    [
        (lambda: layers.Lambda(lambda x: x / 255, name="custom"), '"custom"'),
        (layers.Identity, "preprocessing is unknown"),
    ],
)
def test_model_with_custom_code_or_unknown_preprocessing_is_rejected(
    tmp_path, create_first_layer, message
):
    model = keras.Sequential([keras.Input((8, 8, 3)), create_first_layer(), layers.Conv2D(2, 1)])
    model.save(tmp_path / "a.keras")
    with pytest.raises(FinetuneError, match=message):
        finetune.backbone("keras", [f"model.path={tmp_path}/a.keras"])


def test_model_with_reserved_layer_names_trains_and_predicts(train_tiny_model, image_directory):
    first = train_tiny_model("recipe=probe")
    second = train_tiny_model(
        "recipe=probe", f"model.path={first.directory.model}", "model.size=32"
    )
    assert second.evaluate(image_directory)["accuracy"] == second.metrics["test"]["accuracy"] > 0.8


def test_previous_run_is_a_backbone_for_new_classes(train_tiny_model, tmp_path):
    first = train_tiny_model("recipe=tail")
    data = create_class_directories(
        tmp_path, 8, colors={"dark": (40, 40, 40), "light": (210, 210, 210)}
    )
    second = finetune.train(data, overrides=[f"model.weights={first.path}", "recipe=probe"])
    assert second.classes == ["dark", "light"] and second.metrics["val"]["accuracy"] == 1
    first_graph, second_graph = (run.network.branches[0].backbone.graph for run in (first, second))
    assert second_graph.compute_fingerprint() == first_graph.compute_fingerprint()
