"""Small variants of each architecture, compared with the outputs of timm and Transformers."""

import json
import subprocess
import sys
from dataclasses import asdict, replace
from pathlib import Path

import keras
import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf
from safetensors.numpy import save_file

import finetune
from finetune import FinetuneError
from finetune.backbones.backbone import build_backbone
from finetune.backbones.custom import resize_graph
from finetune.backbones.hub import BUILTIN_MODELS, Checkpoint, locate_checkpoint
from finetune.config.compose import load_config
from finetune.config.schema import ModelConfig, Weights
from finetune.runtimes import create_extractor
from finetune.runtimes.folding import FoldedGraph
from tests.backbones.seeded import create_seeded_images, create_seeded_tensor
from tests.helpers import THOROUGH, create_class_directories, locate_checkpoint_or_skip

with Path(__file__).with_name("variants.jsonl").open() as file:
    VARIANTS = {variant["name"]: variant for variant in map(json.loads, file)}
# The variants with layers or operations that no model in conf/model/ has.
UNUSUAL_VARIANTS = [
    *("convnextv2_atto", "resnext50_32x4d", "resnet26d", "tf_efficientnetv2_b0"),
    *("vit_base_patch32_clip_quickgelu_224", "vit_medium_patch16_gap_240"),
    "Dinov2WithRegistersModel",
]


def write_variant(name, config=None, tensors=None, bare=False, model="auto"):
    """Write a checkpoint with overrides of `config` and `tensors`, and return its settings."""
    variant, directory = VARIANTS[name], Path(name)
    directory.mkdir(exist_ok=True)
    seeded = {key: create_seeded_tensor(key, shape) for key, shape in variant["shapes"].items()}
    seeded = {key: t for key, t in (seeded | (tensors or {})).items() if t is not None}
    save_file(seeded, directory / "model.safetensors")
    if not bare:
        (directory / "config.json").write_text(json.dumps(variant["config"] | (config or {})))
    return ModelConfig(name=model, weights=str(directory))


def compute_relative_error(checkpoint, name):
    expected, size = np.array(VARIANTS[name]["features"]), VARIANTS[name]["size"]
    features = np.asarray(build_backbone(checkpoint, size).graph.run(create_seeded_images(size)))
    return np.abs(features[:, :: features.shape[1] // 24] - expected).max() / np.abs(expected).max()


@pytest.mark.parametrize("name", VARIANTS)
def test_variant_matches_reference_features(name):
    checkpoint = locate_checkpoint(write_variant(name))
    assert Checkpoint.from_json(json.loads(json.dumps(asdict(checkpoint)))) == checkpoint
    assert compute_relative_error(checkpoint, name) < 2e-5


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("mobilenetv3_small_050", {"padding": "same"}),
        ("mobilenetv3_small_050", {"epsilon": 1e-3}),
        ("convnext_tiny", {"epsilon": 1e-5}),
        ("vit_small_patch16_224", {"antialias": False}),
        ("ViTForImageClassification", {"epsilon": 1e-6}),
        ("CLIPVisionModelWithProjection", {"activation": "gelu"}),
    ],
)
def test_references_distinguish_similar_graphs(name, change):
    checkpoint = locate_checkpoint(write_variant(name))
    checkpoint = replace(checkpoint, options=checkpoint.options | change)
    assert compute_relative_error(checkpoint, name) > 2e-4


@pytest.mark.parametrize("name", UNUSUAL_VARIANTS if THOROUGH else UNUSUAL_VARIANTS[:1])
def test_variant_trains_reloads_and_exports(name, tmp_path):
    config, size = write_variant(name), VARIANTS[name]["size"]
    settings = [f"model.weights={config.weights}", f"model.size={size}", "precision=float32"]
    settings += ["recipe=full", "train.epochs=1"]
    run = finetune.train(
        create_class_directories(tmp_path, 8), locate_checkpoint(config).model, settings
    )
    assert all(np.isfinite(weight).all() for weight in run.model.get_weights())
    exports = [("litert", "a.tflite"), ("onnx", "a.onnx"), ("savedmodel", "saved_model")]
    for format, output in exports if THOROUGH else exports[:1]:
        assert run.export(format, output)["agreement"] == 1


def test_grouped_convolutions_run_in_a_frozen_graph():
    backbone = build_backbone(locate_checkpoint(write_variant("resnext50_32x4d")), 32)
    stop = backbone.graph.find_split_index("2")
    images = np.random.default_rng(0).integers(0, 256, (2, 32, 32, 3), np.uint8)
    assert any(getattr(layer, "groups", 1) > 1 for layer in backbone.graph[:stop].layers)
    expected = backbone.graph[:stop].run(backbone.normalize_pixels(images))
    extractor = create_extractor("tensorflow", backbone, "float32", stop=stop, batch_size=2)
    np.testing.assert_allclose(next(extractor.extract([images])), expected, 1e-3, 1e-3)


def test_grouped_convolutions_match_keras_gradients_and_trace_without_xla():
    graph = build_backbone(locate_checkpoint(write_variant("resnext50_32x4d")), 32).graph
    graph = graph[graph.find_split_index("-1") :]
    x = tf.random.stateless_normal((2, *graph.input.shape), (0, 0))
    folded = FoldedGraph(graph, "float32", True)

    def compute_gradient(forward):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(forward(x))
        return tape.gradient(loss, graph.layers[2].kernel)

    assert graph.layers[2].groups == 32
    expected = compute_gradient(graph.run)
    assert np.allclose(compute_gradient(lambda x: folded(x, True)), expected, atol=1e-4)
    traced = tf.function(folded.__call__, autograph=False).get_concrete_function(x)
    assert not any("PartitionedCall" in op.type for op in traced.graph.get_operations())


@pytest.mark.parametrize(
    ("name", "size"), [("convnextv2_atto", 32), ("ViTForImageClassification", 48)]
)
def test_resized_graph_matches_graph_built_at_that_size(name, size):
    checkpoint, images = locate_checkpoint(write_variant(name)), create_seeded_images(64)
    graph = resize_graph(build_backbone(checkpoint, size).graph, 64)
    expected = build_backbone(checkpoint, 64).graph.run(images)
    assert np.allclose(graph.run(images), expected, atol=1e-5)


def test_convnext_v2_gradients_are_finite_for_an_all_zero_channel():
    negative_bias = {"stages.0.blocks.0.mlp.fc1.bias": np.full(64, -100, "f4")}
    checkpoint = locate_checkpoint(write_variant("convnextv2_atto", tensors=negative_bias))
    graph = build_backbone(checkpoint, 32).graph
    with tf.GradientTape() as tape:
        loss = graph.run(tf.constant(create_seeded_images(32)))[0, 0]
    assert all(np.isfinite(g).all() for g in tape.gradient(loss, graph.weights))


def test_every_replica_receives_the_weights():
    checkpoint = locate_checkpoint(write_variant("convnext_tiny"))
    with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
        kernel = build_backbone(checkpoint, 32).graph.weights[0]
    expected = create_seeded_tensor("stem.0.weight", (16, 3, 4, 4)).transpose(2, 3, 1, 0)
    assert [np.array_equal(replica, expected) for replica in kernel.value.values] == [True, True]


def test_bfloat16_tensors_are_read():
    shapes = VARIANTS["resnet26d"]["shapes"].items()
    tensors = {
        key: create_seeded_tensor(key, shape).astype(ml_dtypes.bfloat16) for key, shape in shapes
    }
    checkpoint = locate_checkpoint(write_variant("resnet26d", tensors=tensors))
    assert compute_relative_error(checkpoint, "resnet26d") < 0.05


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"architecture": "resnetaa50d"}, "resnetaa50d.*resnet50d"),
        ({"architecture": "efficientnet_blur_b0"}, "blur_b0.*efficientnet_b0"),
        ({"architecture": "vit_base_patch16_siglip_224"}, "siglip.*vit_base_patch16"),
        ({"architecture": None, "model_type": "swin"}, "swin"),
        ({"model_args": {"output_stride": 8}}, "output_stride=8.*resnet26d"),
        ({"model_args": {"act_layer": "silu"}}, "act_layer=silu"),
        ({"model_args": {"global_pool": "max"}}, "global_pool=max"),
        ({"architecture": "convnext_tiny"}, "do not match convnext"),
    ],
)
def test_unsupported_variant_is_rejected_with_the_nearest_supported(config, message):
    with pytest.raises(FinetuneError, match=f"(?s){message}"):
        locate_checkpoint(write_variant("resnet26d", config))


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"layer1.0.se.fc1.bias": np.zeros(4, "f4")}, "unused: layer1.0.se.fc1.bias"),
        ({"layer2.1.bn2.running_var": None}, "missing: layer2.1.bn2.running_var"),
        ({"layer2.1.bn2.bias": np.zeros(5, "f4")}, "another shape: layer2.1.bn2.bias"),
        ({"conv1.0.weight": np.zeros((32, 1, 3, 3), "f4")}, "1-channel"),
    ],
)
def test_error_names_mismatched_tensors(tensors, message):
    with pytest.raises(FinetuneError, match=message):
        build_backbone(locate_checkpoint(write_variant("resnet26d", tensors=tensors)), 32)


@pytest.mark.parametrize("name", ["resnext50_32x4d", "convnextv2_atto"])
def test_unambiguous_checkpoint_needs_no_config(name):
    assert compute_relative_error(locate_checkpoint(write_variant(name, bare=True)), name) < 2e-5


@pytest.mark.parametrize(
    ("name", "model"), [("tf_efficientnetv2_b0", "efficientnet"), ("vit_small_patch16_224", "auto")]
)
def test_ambiguous_checkpoint_requires_the_architecture_name(name, model):
    config = write_variant(name, bare=True, model=model)
    with pytest.raises(FinetuneError, match='"architecture"'):
        locate_checkpoint(config)
    Path(name, "config.json").write_text(json.dumps({"architecture": name}))
    assert compute_relative_error(locate_checkpoint(config), name) < 2e-5


def test_non_default_pretrained_source_uses_its_config():
    config = ModelConfig(
        "efficientnet", Weights(source=write_variant("tf_efficientnet_b0").weights)
    )
    assert compute_relative_error(locate_checkpoint(config), "tf_efficientnet_b0") < 2e-5


def test_size_must_be_a_multiple_of_the_patch_size():
    with pytest.raises(FinetuneError, match=r"multiple of 16.*such as 48"):
        build_backbone(locate_checkpoint(write_variant("vit_small_patch16_224")), 50)


@pytest.mark.parametrize(("mode", "fit"), [("squash", "squash"), ("border", "pad"), (None, "crop")])
def test_timm_crop_mode_is_parsed(mode, fit):
    timm_config = VARIANTS["resnet26d"]["config"]["pretrained_cfg"] | {"crop_mode": mode}
    config = write_variant("resnet26d", {"pretrained_cfg": timm_config})
    assert locate_checkpoint(config).weights.fit == fit


MEAN_AND_STD = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}


@pytest.mark.parametrize(
    ("processor", "overrides", "expected"),
    [
        ("ViT", {"size": 48}, (48, 1, "squash", "bilinear", 0.5, 0.5)),
        ("ConvNext", {"size": 224, "crop_pct": 0.9}, (224, 0.9, "crop", "bicubic", 0.5, 0.5)),
        ("ConvNext", {"size": {"shortest_edge": 384}}, (384, 1, "squash", "bicubic", 0.5, 0.5)),
        ("CLIP", {"size": 64, "crop_size": 48}, (48, 0.75, "crop", "bicubic", 0.5, 0.5)),
        ("EfficientNet", {"size": {"height": 64}}, (64, 1, "squash", "bicubic", 0.5, 0.25)),
        ("ViT", {"size": 48, "do_normalize": False}, (48, 1, "squash", "bilinear", 0, 1)),
    ],
)
def test_transformers_preprocessing_is_parsed(processor, overrides, expected):
    config = write_variant("ViTForImageClassification")
    processor_config = {
        "image_processor_type": f"{processor}ImageProcessor",
        **MEAN_AND_STD,
        **overrides,
    }
    Path(config.weights, "preprocessor_config.json").write_text(json.dumps(processor_config))
    weights = locate_checkpoint(config).weights
    resizing = (weights.size, weights.crop, weights.fit, weights.interpolation)
    assert (*resizing, weights.mean[0], weights.std[0]) == expected


@pytest.mark.parametrize("name", BUILTIN_MODELS)
def test_builtin_model_definition_matches_pretrained_checkpoint(name):
    config = load_config(f"model={name}")
    assert locate_checkpoint(config.model, pretrained=False) == locate_checkpoint_or_skip(config)


@pytest.mark.parametrize(
    ("name", "is_model_explicit"), [("resnet50", False), ("dinov2", False), ("mobilenet", True)]
)
def test_builtin_checkpoint_is_recognized_without_config(name, is_model_explicit):
    config = load_config(f"model={name}")
    expected = locate_checkpoint_or_skip(config)
    Path("bare.safetensors").symlink_to(expected.fetch_shards()[0])
    bare = locate_checkpoint(
        replace(
            config.model if is_model_explicit else ModelConfig("auto"), weights="bare.safetensors"
        )
    )
    assert replace(bare, weights=expected.weights) == expected
    assert (bare.weights.size, bare.weights.mean) == (expected.weights.size, expected.weights.mean)


def test_random_weights_depend_on_the_seed_and_need_no_files():
    checkpoint = locate_checkpoint(config := write_variant("convnextv2_atto"))
    Path(config.weights, "model.safetensors").unlink()
    first, repeated, other = (
        build_backbone(checkpoint, 32, seed).graph.compute_fingerprint() for seed in (0, 0, 1)
    )
    assert first == repeated != other


def test_locating_a_cached_checkpoint_imports_no_framework():
    locate_checkpoint_or_skip(load_config("model=resnet50"))
    script = (
        "import sys; from finetune.backbones.hub import locate_checkpoint;"
        "from finetune.config.compose import load_config;"
        "locate_checkpoint(load_config('model=resnet50').model);"
        "print({'tensorflow', 'keras', 'torch', 'huggingface_hub.file_download'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


def test_efficientnet_weight_file_matches_keras_download(monkeypatch, tmp_path):
    keras.utils.set_random_seed(0)
    kwargs, path = (
        {"include_top": False, "input_shape": (32, 32, 3)},
        str(tmp_path / "a.weights.h5"),
    )
    with monkeypatch.context() as offline:
        offline.setattr("keras.src.utils.file_utils.get_file", lambda *_, **__: path)
        offline.setattr(keras.Model, "load_weights", lambda *_: None)
        downloaded = keras.applications.EfficientNetB0(weights="imagenet", **kwargs)
    downloaded.save_weights(path)
    settings = ["model.application=EfficientNetB0", f"model.weights={path}", "model.size=32"]
    pixels = 100 + 30 * create_seeded_images(32)
    expected = np.mean(downloaded(pixels), (1, 2))
    actual = finetune.backbone("keras", settings)(pixels)
    assert np.abs(actual - expected).max() < 1e-4 * np.abs(expected).max()


def test_random_weights_zero_only_the_last_batchnorm_of_each_residual_branch():
    checkpoint = locate_checkpoint(load_config("model=resnet18").model, pretrained=False)
    layers = build_backbone(checkpoint, 32, seed=0).graph.layers
    zeroed = {x.name for x in layers if hasattr(x, "gamma") and not x.gamma.numpy().any()}
    assert zeroed == {f"layer{stage}.{block}.bn2" for stage in range(1, 5) for block in range(2)}
