"""The `FeatureExtractor` contract, checked for every registered runtime."""

import subprocess
import sys
from dataclasses import replace

import keras
import numpy as np
import pytest
import tensorflow as tf

from finetune import FinetuneError
from finetune._internal.tensorflow_setup import MIN_BATCH_SIZE
from finetune.backbones.backbone import Backbone, build_backbone
from finetune.backbones.graph import Graph
from finetune.backbones.hub import BUILTIN_MODELS, Checkpoint
from finetune.backbones.pooling import compute_features, select_feature_groups
from finetune.config.schema import Weights
from finetune.runtimes import RUNTIMES, create_extractor, gpu
from finetune.runtimes.base import extract_batch
from finetune.runtimes.tensorflow import TensorFlowExtractor
from finetune.training.distribution import choose_strategy

SIZE = 16
PIXELS = np.random.default_rng(0).integers(0, 256, (7, SIZE, SIZE, 3), np.uint8)
for_each_runtime = pytest.mark.parametrize("runtime", RUNTIMES)


@pytest.fixture(scope="module")
def backbone():
    keras.utils.set_random_seed(0)
    x = inputs = keras.Input((SIZE, SIZE, 3))
    for index, stride in enumerate((2, 1, 1)):
        x = keras.layers.Conv2D(8, 3, stride, "same")(x)
        x = keras.layers.BatchNormalization(
            beta_initializer="normal", moving_mean_initializer="normal", epsilon=0.5
        )(x)
        x = keras.layers.ReLU(name=f"block{index}")(x)
    model = keras.Model(inputs, keras.layers.GlobalAveragePooling2D()(x))
    weights = Weights(source="random", mean=(0.4, 0.5, 0.6), std=(0.2, 0.3, 0.4), bgr=True)
    return Backbone(Graph.from_model(model), weights)


def assert_extracts(extractor, inputs, expected):
    batches = list(extractor.extract([inputs[:5], inputs[5:]]))
    assert [(batch.dtype, len(batch)) for batch in batches] == [("float32", 5), ("float32", 2)]
    np.testing.assert_allclose(np.concatenate(batches), expected, atol=1e-4)


@for_each_runtime
@pytest.mark.parametrize("scale", [1, 2])
def test_pooled_features_agree_with_keras(backbone, runtime, scale):
    groups = select_feature_groups(backbone.graph)
    layers = [layer for group in groups for layer in group.feature_layers]
    x = backbone.build_normalization(PIXELS.astype("float32"))
    expected = np.hstack(compute_features(backbone.graph, layers, x))
    extractor = create_extractor(runtime, backbone, "float32", feature_layers=layers)
    assert (extractor.input_size, extractor.output_shape) == (SIZE, expected.shape[1:])
    assert_extracts(extractor, PIXELS.repeat(scale, 1).repeat(scale, 2), expected)


@for_each_runtime
@pytest.mark.parametrize("response_norm", [False, True])
def test_a_convnext_prefix_runs_on_views_smaller_than_its_input(runtime, response_norm):
    options = BUILTIN_MODELS["convnext"]["options"] | {"depths": [1], "widths": [8], "kernels": [3]}
    options |= {"response_norm": response_norm}
    checkpoint = Checkpoint(**BUILTIN_MODELS["convnext"] | {"options": options}, weights=Weights())
    small, large = (build_backbone(replace(checkpoint, min_size=4), n, 0) for n in (SIZE, 24))
    stop = small.graph.find_split_index("stages.0")
    expected = small.graph[:stop].run(small.normalize_pixels(PIXELS))
    assert_extracts(create_extractor(runtime, large, "float32", stop=stop), PIXELS, expected)


@for_each_runtime
def test_prefix_and_tail_agree_with_keras(backbone, runtime):
    graph, index = backbone.graph, backbone.graph.find_split_index("block1")
    maps = np.asarray(graph[:index].run(backbone.build_normalization(PIXELS.astype("float32"))))
    prefix = create_extractor(runtime, backbone, "float32", stop=index)
    assert prefix.output_shape == maps.shape[1:]
    assert_extracts(prefix, PIXELS, maps)
    maps = maps.astype("float16")  # as the feature cache stores them
    tail = create_extractor(runtime, backbone, "float32", start=index)
    assert_extracts(tail, maps, graph[index:].run(maps.astype("float32")))


@for_each_runtime
def test_features_do_not_depend_on_the_batch(backbone, runtime):
    extractor = create_extractor(runtime, backbone, "float32", batch_size=4)
    single = extract_batch(extractor, PIXELS[5:6])
    np.testing.assert_allclose(single[0], extract_batch(extractor, PIXELS)[5], atol=1e-6)


@for_each_runtime
def test_track_weights_follows_an_update(backbone, runtime):
    extractor = create_extractor(runtime, backbone, "float32", track_weights=True)
    before, beta = extract_batch(extractor, PIXELS), backbone.graph.layers[-1].beta
    beta.assign_add(np.ones(8, "float32"))
    assert (extract_batch(extractor, PIXELS) > before).all()


def test_identity_differs_by_runtime_and_by_subgraph(backbone):
    def list_identities():
        cases = [(runtime, stop) for runtime in RUNTIMES for stop in (3, None)]
        return [repr(create_extractor(r, backbone, "float32", stop=s).identity) for r, s in cases]

    assert list_identities() == list_identities()
    assert len(set(list_identities())) == 2 * len(RUNTIMES)


def test_tensorflow_never_runs_a_batch_of_one(backbone, monkeypatch):
    batch_sizes = []

    def record_batch_size(self, x):
        batch_sizes.append(x.shape[0])
        return x

    monkeypatch.setattr(TensorFlowExtractor, "build_graph", record_batch_size)
    for batch_size in (1, 3):
        extractor = create_extractor("tensorflow", backbone, "float32", batch_size=batch_size)
        assert [len(extract_batch(extractor, PIXELS[:n])) for n in (1, 7, 1)] == [1, 7, 1]
    assert min(batch_sizes) == MIN_BATCH_SIZE > 1


@pytest.fixture
def simulated_gpu(monkeypatch):
    monkeypatch.setattr(gpu, "find_gpu", lambda: "CPU:1")
    monkeypatch.setattr(gpu, "read_gpu_memory", lambda: 80e9)


def limit_batch_size(monkeypatch, limit):
    """Make larger steps run out of memory, and return the list of compiled batch sizes."""
    compile_step, batch_sizes = TensorFlowExtractor._compile_step, []

    def exhaust_memory(_):
        raise tf.errors.ResourceExhaustedError(None, None, "OOM")

    def compile_limited_step(self, spec):
        batch_sizes.append(spec.shape[0])
        return compile_step(self, spec) if spec.shape[0] <= limit else exhaust_memory

    monkeypatch.setattr(TensorFlowExtractor, "_compile_step", compile_limited_step)
    return batch_sizes


@pytest.mark.parametrize("device_count", [1, 2])
def test_a_gpu_batch_follows_the_memory_and_halves_until_it_fits(
    backbone, simulated_gpu, monkeypatch, device_count
):
    expected = extract_batch(create_extractor("tensorflow", backbone, "float32"), PIXELS)
    batch_sizes = limit_batch_size(monkeypatch, 40)
    strategy = choose_strategy(device_count)
    extractor = create_extractor(
        "tensorflow", backbone, "float32", batch_size=32, strategy=strategy
    )
    assert extractor.batch_size == 128 * device_count
    row_batches = [np.arange(length)[::-1] % 7 for length in (1, 128, 5, 70, 1, 33)]
    outputs = extractor.extract(PIXELS[rows] for rows in row_batches)
    for rows, features in zip(row_batches, outputs, strict=True):
        np.testing.assert_allclose(features, expected[rows], atol=1e-5)
    assert {*batch_sizes} == {128, 64, 32} and batch_sizes.count(32) == 1


def test_out_of_memory_is_raised_at_the_smallest_batch(backbone, simulated_gpu, monkeypatch):
    batch_sizes = limit_batch_size(monkeypatch, 0)
    with pytest.raises(tf.errors.ResourceExhaustedError):
        extract_batch(create_extractor("tensorflow", backbone, "float32"), PIXELS)
    assert batch_sizes == [16, 8, 4, MIN_BATCH_SIZE]


@pytest.mark.parametrize(
    ("runtime", "dtype", "message"), [("onxx", "float32", "onxx"), ("onnx", "bfloat16", "bfloat16")]
)
def test_unknown_runtime_or_precision_is_rejected(backbone, runtime, dtype, message):
    with pytest.raises(FinetuneError, match=message):
        create_extractor(runtime, backbone, dtype)


def test_registry_imports_no_runtime():
    code = "import sys; sys.modules.update(tensorflow=None, onnx=None); import finetune.runtimes"
    subprocess.run([sys.executable, "-c", code], check=True)
