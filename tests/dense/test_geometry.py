"""Views, tiles and the detector's grid keep every target on its pixels."""

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from finetune.backbones.backbone import build_backbone
from finetune.backbones.hub import locate_checkpoint
from finetune.backbones.pyramid import FeatureMap, Pyramid, build_pyramid, list_slices
from finetune.config.schema import AugmentConfig
from finetune.data.views import DenseView
from finetune.heads.decoder import build_decoder
from finetune.runtimes import create_extractor
from finetune.runtimes.base import extract_batch
from finetune.tasks.detection.boxes import compute_loss, decode_boxes, encode_boxes
from tests.backbones.test_architectures import write_variant


@given(st.binary(min_size=16, max_size=16), st.integers(0, 5), st.booleans())
def test_a_mask_and_a_box_follow_their_image_through_every_view(digest, index, is_square):
    shape = (120, 120 if is_square else 200)
    mask = np.zeros(shape, np.uint8)
    mask[30:66, shape[1] // 4 : shape[1] // 2] = 1
    view = DenseView.from_digest(digest, index, AugmentConfig(vflip=True, turns=True), is_square)
    pixels = view.transform_image(np.uint8([[0, 0, 0], [255, 0, 0]])[mask]).astype(int)
    moved = view.transform_mask(mask, shape, 0)
    redness = pixels[..., 0] - pixels[..., 1]  # between these limits at the blended edges
    assert moved[redness > 200].all() and not moved[redness < 30].any()
    rows, columns = moved.nonzero()
    [corners] = view.transform_boxes(np.array([[0.25, 0.25, 0.5, 0.55]])).clip(0, 1) * (
        shape[::-1] * 2
    )
    np.testing.assert_allclose(
        corners, [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1], atol=1
    )


@given(st.tuples(*[st.floats(0, 0.5)] * 2), st.tuples(*[st.floats(0.05, 0.5)] * 2))
def test_an_encoded_box_decodes_to_itself(origin, size):
    corners = np.array([[*origin, *np.add(origin, size)]])
    grid = encode_boxes(corners, np.array([1]), np.array([False]), (24, 40))
    output = np.dstack([grid[..., :4], np.zeros(grid.shape[:2]), grid[..., 5]])
    np.testing.assert_allclose(decode_boxes(output, 0.2, 10), [[*corners[0], 1, 1]], atol=1e-6)


def test_duplicates_are_averaged_the_same_way_at_every_threshold():
    output = np.zeros((1, 10, 6))
    output[0, 4] = [0.2, 0.4, 0.2, 0.4, 0.8, 0]
    output[0, 5] = [0.2, 0.4, 0.2, 0.4, 0.4, 0.3]  # 0.1 to the right, with a quarter of the weight
    expected = [[0.27, 0.1, 0.67, 0.9, 0.8, 0], [0.35, 0.1, 0.75, 0.9, 0.3, 1]]
    np.testing.assert_allclose(decode_boxes(output, 0.001, 10), expected)
    np.testing.assert_allclose(decode_boxes(output, 0.5, 10), expected[:1])


def test_the_loss_is_lowest_at_the_encoded_boxes_and_ignores_an_ignored_box():
    corners = np.array([[0.1, 0.1, 0.5, 0.5], [0.6, 0.6, 0.9, 0.9]])
    grid = encode_boxes(corners, np.array([0, 0]), np.array([False, True]), (20, 20))
    outputs = np.dstack([grid[..., :4], grid[..., 5]]).clip(1e-6, 1 - 1e-6)
    logits = np.log(outputs / (1 - outputs))
    logits[grid[..., 5] < 0] = 9
    assert compute_loss(grid, logits) < 0.01
    assert compute_loss(grid, logits + np.float32([0.5] * 4 + [0])) > 0.5
    assert compute_loss(grid, logits - np.float32([0] * 4 + [3])) > 0.1


def test_a_decoder_has_a_pyramid_for_each_loss_and_a_channel_for_each_class():
    maps = [FeatureMap((n, n, 4), (n, n), (1, 1)) for n in (4, 2)]
    decoder = build_decoder(maps, [np.ones(4)] * 2, (32, 32), 8, [np.zeros(4), np.zeros(60)], 0)
    features = np.random.default_rng(0).normal(size=(2, 80)).astype(np.float32)
    with tf.GradientTape(persistent=True) as tape:
        losses = [tf.reduce_sum(x) for x in tf.split(decoder(features), [4, 60], -1)]
    gradients = (tape.gradient(loss, decoder.trainable_weights) for loss in losses)
    assert not any(np.any(a) and np.any(b) for a, b in zip(*gradients, strict=True))
    assert decoder.layers[-2].kernel.shape == (1, 1, 60, 60)


@pytest.mark.parametrize("runtime", ["tensorflow", "onnx"])
def test_a_transformers_tiles_join_into_one_map(runtime):
    tile = build_backbone(locate_checkpoint(write_variant("vit_small_patch16_224")), 32, width=48)
    whole = build_pyramid(tile, Pyramid((64, 144), tiles=(2, 3)))
    pixels = np.random.default_rng(0).integers(256, size=(2, 64, 144, 3), dtype=np.uint8)
    actual = extract_batch(create_extractor(runtime, whole, "float32"), pixels)
    single = create_extractor("tensorflow", build_pyramid(tile, Pyramid((32, 48))), "float32")
    assert actual.shape[1:3] == (4, 9)
    np.testing.assert_allclose(
        actual[:, 2:, 3:6], extract_batch(single, pixels[:, 32:, 48:96]), atol=1e-4
    )
    np.testing.assert_allclose(np.linalg.norm(actual, axis=-1), 1, atol=1e-4)
    flat = build_pyramid(tile, Pyramid((64, 144), 8, (2, 3)))
    assert flat.graph.output.shape == (list_slices(flat.maps)[-1].stop,)
