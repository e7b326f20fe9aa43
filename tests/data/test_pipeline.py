import time
from dataclasses import replace

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from finetune.config.schema import NO_AUGMENTATION, AugmentConfig
from finetune.data.device_augmentation import augment_batch, augment_on_device
from finetune.data.images.decode import Decoder
from finetune.data.index import get_targets
from finetune.data.pipeline import (
    BatchSchedule,
    CropLoader,
    ImageLoader,
    InputWaitTimer,
    create_inference_dataset,
    create_training_dataset,
)
from tests.helpers import (
    create_class_directories,
    create_image,
    load_dataset,
    load_task_and_dataset,
    save_image,
)


def load_view(dataset, augment, samples, view=0):
    loader = ImageLoader(dataset.image_cache, augment, 32)
    [batch] = create_inference_dataset(loader, samples, view, len(samples))
    return batch.numpy()


def test_augmentation_of_an_image_is_independent_of_its_batch(image_directory):
    dataset, augment = load_dataset(image_directory), AugmentConfig(saturation=0.3, turns=True)
    batch = load_view(dataset, augment, dataset.train[:8]).astype(int)
    assert np.abs(batch[5] - load_view(dataset, augment, dataset.train[5:6])[0]).max() <= 1
    assert np.abs(batch - load_view(dataset, augment, dataset.train[:8], 2)).mean() > 5


def test_center_view_equals_the_prediction_input(image_directory):
    dataset = load_dataset(image_directory)
    decoded = [dataset.image_cache.decoder.decode_centered(sample.source) for sample in dataset.val]
    assert np.array_equal(load_view(dataset, NO_AUGMENTATION, dataset.val), decoded)


@pytest.mark.parametrize(
    ("settings", "change"),
    [({"hflip": True}, np.fliplr), ({"vflip": True}, np.flipud), ({"turns": True}, np.rot90)],
)
def test_flips_and_rotations_are_drawn_per_image(image_directory, settings, change):
    dataset = load_dataset(image_directory)
    original, changed = (
        load_view(dataset, a, dataset.train)
        for a in (NO_AUGMENTATION, replace(NO_AUGMENTATION, **settings))
    )
    assert 5 < sum(np.array_equal(a, b) for a, b in zip(original, changed, strict=True)) < 50
    assert (
        5 < sum(np.array_equal(change(a), b) for a, b in zip(original, changed, strict=True)) < 50
    )


@pytest.mark.parametrize(
    ("crop", "size", "uses_xla"),
    [("resized", 24, True), ("resized", 48, False), ("shift", 32, False)],
)
def test_device_augmentation_agrees_with_opencv(tmp_path, crop, size, uses_xla):
    random = np.random.default_rng(0)
    for index, shape in enumerate(random.integers(30, 120, (40, 2))):
        image = random.integers(0, 256, (*shape, 3), np.uint8) // np.uint8([1, 2, 3])
        save_image(Image.fromarray(image), tmp_path / f"class{index % 2}" / f"{index}.png")
    dataset = load_dataset(tmp_path)
    assert len({image.shape for image in dataset.image_cache.read_scaled(dataset.train)}) > 5
    augment = AugmentConfig(crop, 0.2, True, True, True, 0.6, 0.6, 0.9)
    loader = ImageLoader(dataset.image_cache, augment, size)
    augment_images = tf.function(augment_on_device, jit_compile=uses_xla, autograph=False)
    actual = augment_images(*CropLoader(loader).load(dataset.train, 1), size).numpy()
    errors = np.abs(actual - loader.load(dataset.train, 1))
    assert errors.max() < 5 and errors.mean() < 0.6  # OpenCV rounds after each operation


def test_input_wait_ends_when_the_last_requested_shard_is_loaded(monkeypatch):
    timer = InputWaitTimer()
    timer.shards_per_batch = 2
    for index, seconds in [(1, 1.0), (0, 2.0), (2, 3.0), (4, 4.0), (5, 5.0), (3, 9.0)]:
        with monkeypatch.context() as patch:
            patch.setattr(time, "perf_counter", lambda seconds=seconds: seconds)
            timer.record_load(index)
    assert [timer.measure_wait(1, 2.5), timer.measure_wait(2, 6.0)] == [0, 3]


@pytest.mark.parametrize("kind", ["mixup", "cutmix"])
def test_mixed_targets_match_the_mixed_pixels(image_directory, kind):
    task, dataset = load_task_and_dataset(image_directory)
    schedule = BatchSchedule(63, 16, 0)

    def encode_samples(samples):
        return task.build_label_matrix(task.encode_targets(get_targets(samples)))

    def read_labels(rows):
        return encode_samples([dataset.train[row] for row in rows]), np.ones(len(rows), "f4")

    class LabelImageLoader(ImageLoader):
        def load(self, samples, view):
            batch = super().load(samples, view)
            batch[:] = 250 * encode_samples(samples)[:, None, None]
            return batch

    loader = LabelImageLoader(dataset.image_cache, NO_AUGMENTATION, 32)
    augment = AugmentConfig(**{kind: 1.0})
    [batch] = create_training_dataset(
        loader, dataset.train, read_labels, augment, schedule, range(1)
    )
    images, targets, _ = augment_batch(batch, 32)
    assert np.abs(images.numpy().mean((1, 2)) / 250 - targets).max() < 0.01
    assert targets.numpy().max(1).min() < 0.8


@given(st.integers(1, 200), st.integers(1, 64))
def test_every_batch_is_full_and_an_epoch_covers_the_samples(count, batch_size):
    schedule = BatchSchedule(count, batch_size, 0)
    batches = [schedule.get_indices(step) for step in range(schedule.steps_per_epoch)]
    assert {len(batch) for batch in batches} == {batch_size}
    assert len({*np.concatenate(batches)}) >= count - batch_size / 2


def test_only_new_or_changed_images_are_decoded(tmp_path, monkeypatch):
    load_dataset(create_class_directories(tmp_path, 5))
    sources = []
    for method in ("decode", "read_info"):
        original = getattr(Decoder, method)
        monkeypatch.setattr(
            Decoder, method, lambda d, s, original=original: sources.append(s) or original(d, s)
        )
    changed = [
        str(save_image(create_image(n), tmp_path / "red" / name))
        for n, name in enumerate(["new.png", "red0_0.png"])
    ]
    load_dataset(tmp_path)
    assert sources == changed * 2


def test_uncached_decoding_gives_the_cached_pixels(image_directory):
    uncached = load_dataset(image_directory, "cache.max_gb=0")
    cached = load_dataset(image_directory)
    assert uncached.image_cache.is_uncached and not cached.image_cache.is_uncached
    assert np.array_equal(
        load_view(uncached, AugmentConfig(), uncached.train),
        load_view(cached, AugmentConfig(), cached.train),
    )
