"""The contract of every built-in backbone, tested with its pretrained weights."""

import csv
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import keras
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image
from sklearn.datasets import load_sample_image

import finetune
from finetune._internal.files import read_json
from finetune.backbones.checkpoints import read_tensors
from finetune.backbones.hub import BUILTIN_MODELS
from finetune.backbones.references import OUTPUT_STRIDE, create_test_pattern, read_reference_outputs
from finetune.cli.commands import MODEL_SUMMARIES_PATH
from finetune.config.compose import load_config
from finetune.runtimes.tensorflow import TensorFlowExtractor
from finetune.training.backbones import load_backbone, plan_embedding_backbone
from finetune.training.trainable_model import TrainableModel
from tests.helpers import THOROUGH, create_image, locate_checkpoint_or_skip, save_image

# All combinations take too long for CI, which runs only the first recipe and export format.
SELECTION = slice(None if THOROUGH else 1)
RECIPES = ["tail", "full", "scratch"][SELECTION]
EXPORTS = [("onnx", "a.onnx"), ("litert", "a.tflite"), ("savedmodel", "saved_model")][SELECTION]


@pytest.fixture(scope="module", params=BUILTIN_MODELS)
def builtin_model(request):
    """A backbone, a test pattern and a natural image, and the Keras model's features for them."""
    config = load_config(f"model={request.param}")
    checkpoint = locate_checkpoint_or_skip(config)
    size = checkpoint.weights.size
    natural_image = Image.fromarray(load_sample_image("china.jpg")).resize((size, size))
    images = np.stack([create_test_pattern(size), natural_image])
    backbone = load_backbone(plan_embedding_backbone(config.model))
    return SimpleNamespace(
        config=config.model,
        checkpoint=checkpoint,
        backbone=backbone,
        images=images,
        features=np.asarray(backbone.build_model("backbone")(images)),
    )


@pytest.fixture(scope="module")
def stripes_directory(tmp_path_factory):
    return write_stripes(tmp_path_factory.mktemp("stripes"), 12)


def write_stripes(root, count):
    """Write two classes of `count` images, of horizontal and of vertical stripes."""
    for seed, (name, size) in product(range(count), {"rows": (1, 40), "columns": (48, 1)}.items()):
        save_image(create_image(seed, size=size).resize((48, 40)), root / name / f"{seed}.png")
    return root


def test_outputs_match_the_source_framework(builtin_model):
    features = builtin_model.features[0]
    expected = read_reference_outputs(builtin_model.backbone.weights.revision)
    assert np.abs(features[::OUTPUT_STRIDE] - expected["features"]).max() < 1e-3
    if "logits" in expected:
        tensors = read_tensors(builtin_model.checkpoint.fetch_shards())
        head = {
            key.split(".")[-1]: tensor for key, tensor in tensors if tensor.shape[:1] == (1000,)
        }
        logits = features @ head["weight"].T + head["bias"]
        assert np.abs(logits[::OUTPUT_STRIDE] - expected["logits"]).max() < 1e-3


def test_folded_prefix_and_tail_match_the_keras_model(builtin_model):
    backbone, expected = builtin_model.backbone, builtin_model.features
    split_index = backbone.graph.find_split_index(builtin_model.config.tail)

    def compute_relative_errors(dtype):
        prefix = TensorFlowExtractor(backbone, dtype, 0, split_index, batch_size=2)
        tail = TensorFlowExtractor(backbone, dtype, split_index, None, batch_size=2)
        difference = tail(prefix(builtin_model.images)) - expected
        return np.linalg.norm(difference, axis=1) / np.linalg.norm(expected, axis=1)

    assert compute_relative_errors("float32").max() < 1e-4
    pattern_error, natural_image_error = compute_relative_errors("bfloat16")
    assert natural_image_error < 0.1
    # The other backbones default to float32, because such patterns amplify their rounding errors.
    assert pattern_error < 0.15 or not builtin_model.config.gain_in_16_bits


def test_training_gradients_match_the_keras_model(builtin_model):
    backbone, head = builtin_model.backbone, keras.layers.Dense(3)
    graph = backbone.graph
    head.build((None, *graph.output.shape))
    split_index = graph.find_split_index("-1")
    model = TrainableModel(backbone, head, split_index, True, "float32", "affine")
    prefix = TensorFlowExtractor(backbone, "float32", stop=split_index, batch_size=2)
    x = tf.constant(prefix(builtin_model.images))

    def compute_gradients(forward):
        with tf.GradientTape() as tape:
            loss = forward(x)[0, 0]
        return np.concatenate([np.ravel(g) for g in tape.gradient(loss, model.trainable_weights)])

    expected = compute_gradients(lambda x: head(graph[split_index:].run(x)))
    actual = compute_gradients(tf.function(lambda x: model(x, training=True), autograph=False))
    assert np.linalg.norm(actual - expected) < 1e-3 * np.linalg.norm(expected)


def test_the_models_command_has_the_summary_of_the_graph(builtin_model):
    graph = builtin_model.backbone.graph
    assert read_json(MODEL_SUMMARIES_PATH)[builtin_model.config.name] == {
        "parameters": graph.parameter_count,
        "multiply_adds": graph.count_operations()[0],
        "blocks": [*graph.blocks],
    }


def test_only_builtin_keras_layers_are_used(builtin_model):
    layer_types = vars(keras.layers).values()
    assert all(type(call.op) in layer_types for call in builtin_model.backbone.graph.calls)


def get_last_kernel(backbone):
    return [kernel for call in backbone.graph.calls for kernel in call.kernels][-1].numpy()


@pytest.mark.parametrize("recipe", RECIPES)
def test_backbone_trains_predicts_and_exports(builtin_model, recipe, stripes_directory):
    config, epoch_count = builtin_model.config, 12 if recipe == "scratch" else 2
    settings = [f"recipe={recipe}", f"model.size={2 * config.min_size}", "data.val_fraction=0.33"]
    settings += [f"train.epochs={epoch_count}", "train.batch_size=8"]
    if recipe == "scratch":  # 16 images are too few to learn from random weights
        stripes_directory = write_stripes(Path("stripes"), 48)
    run = finetune.train(stripes_directory, config.name, settings)

    with run.directory.predictions.open() as file:
        expected = {row["path"]: row["predicted"] for row in csv.DictReader(file)}
    assert {prediction.path: prediction.label for prediction in run.predict(expected)} == expected
    *_, last_epoch = (row for row in run.metrics["history"] if row["stage"] == recipe)
    expected_best = (recipe, epoch_count) if recipe == "scratch" else ("head", 1)
    assert (run.metrics["kept"]["stage"], run.metrics["kept"]["epoch"]) == expected_best
    assert last_epoch["val_accuracy"] > 0.7 and run.metrics["val"]["accuracy"] > 0.7
    before = get_last_kernel(builtin_model.backbone)
    after = get_last_kernel(run.network.branches[0].backbone)
    assert before.shape == after.shape and not np.array_equal(before, after)
    for format, output in EXPORTS if recipe == "tail" else ():
        assert run.export(format, output)["agreement"] == 1
