"""Sources that exist only in Python: tf.data, encoded bytes, file objects and float arrays."""

import io

import numpy as np
import pytest
import tensorflow as tf

from finetune import FinetuneError
from finetune.cache.shards import Cache
from finetune.config.schema import CacheConfig, DataConfig
from finetune.data.images.decode import Decoder
from finetune.data.images.geometry import Geometry
from finetune.data.readers.pixel_range import convert_training_arrays
from finetune.data.readers.sources import find_images, read_source
from finetune.tasks.inference import resolve_task

IMAGES = np.random.default_rng(0).integers(0, 256, (6, 8, 8, 3), np.uint8)
LABELS = np.array([0, 1, 2, 0, 1, 2])
DECODER = Decoder(Geometry(8))
from_slices = tf.data.Dataset.from_tensor_slices


@pytest.fixture
def cache():
    with Cache(CacheConfig()) as cache:
        yield cache


def decode_samples(samples):
    return np.stack([DECODER.decode_scaled(sample.source) for sample in samples])


def encode_images():
    return [tf.io.encode_png(image).numpy() for image in IMAGES]


@pytest.mark.parametrize(
    "create_dataset",
    [
        lambda: from_slices((IMAGES, LABELS)),
        lambda: from_slices((IMAGES.astype("f4"), LABELS)).batch(4),
        lambda: from_slices((IMAGES, np.eye(3, dtype="f4")[LABELS])).batch(3),
        lambda: from_slices((IMAGES, np.eye(3, dtype="f4")[LABELS])),
        lambda: from_slices({"image": IMAGES, "label": LABELS, "id": LABELS}).batch(5),
        lambda: from_slices((encode_images(), LABELS[:, None].astype("f4"))).batch(4),
        lambda: from_slices((IMAGES, LABELS)).repeat().filter(lambda x, y: True).take(6),
    ],
)
def test_dataset_keeps_its_pixels_labels_and_class_order(create_dataset, cache):
    dataset = create_dataset()
    dataset.class_names = ["zebra", "ant", "moth"]
    task, index, _ = resolve_task(read_source(DataConfig(), cache, dataset.prefetch(1)), None)
    assert (task.name, list(task.classes)) == ("multiclass", dataset.class_names)
    assert [sample.label for sample in index.samples] == dataset.class_names * 2
    assert not any(isinstance(sample.source, np.ndarray) for sample in index.samples)
    np.testing.assert_array_equal(decode_samples(index.samples), IMAGES)
    np.testing.assert_array_equal(decode_samples(find_images(dataset, DataConfig(), cache)), IMAGES)


def test_dataset_may_hold_several_sizes_grayscale_batches_and_splits(cache):
    sizes = tf.data.Dataset.range(5, 8).map(lambda n: (tf.zeros((n, 9, 3), tf.uint8), n))
    gray = from_slices((IMAGES[..., 0], LABELS)).batch(3)
    data = {"train": sizes, "validation": sizes.ragged_batch(2), "test": gray}
    samples = read_source(DataConfig(), cache, data).samples
    heights = [DECODER.create_preview(sample.source, 99).height for sample in samples]
    assert heights == [5, 6, 7] * 2 + [8] * 6
    assert [sample.split for sample in samples] == ["train"] * 3 + ["val"] * 3 + ["test"] * 6


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (np.eye(3)[LABELS] + np.eye(3)[(LABELS + 1) % 3], ("multilabel", ("0", "1", "2"))),
        (LABELS + 0.5, ("regression", ("value",))),
        (["a", "b", "é"] * 2, ("multiclass", ("a", "b", "é"))),
    ],
)
def test_task_is_inferred_from_the_labels_of_a_dataset(labels, expected, cache):
    index = read_source(DataConfig(), cache, from_slices((IMAGES, labels)).batch(4))
    task = resolve_task(index, None)[0]
    assert (task.name, task.classes) == expected


def test_class_names_do_not_survive_a_map_that_may_relabel(cache):
    dataset = from_slices((IMAGES, LABELS))
    dataset.class_names = ["a", "b", "c"]
    dataset = dataset.map(lambda x, y: (x, 2 - y))
    assert read_source(DataConfig(), cache, dataset).samples[0].label == "2"
    assert read_source(DataConfig(classes=[*"cba"]), cache, dataset).samples[0].label == "a"


@pytest.mark.parametrize(
    ("create_dataset", "message"),
    [
        (lambda: from_slices((IMAGES, LABELS)).repeat(), "infinite"),
        (lambda: from_slices((IMAGES, LABELS)).repeat().filter(lambda x, y: True), "infinite"),
        (lambda: from_slices(IMAGES), "no labels"),
        (lambda: from_slices((IMAGES, LABELS, LABELS)), "sample weights"),
        (lambda: from_slices({"pixels": IMAGES, "label": LABELS}), "data.image_key"),
        (lambda: from_slices((IMAGES / 255, LABELS)), "Multiply them by 255"),
        (lambda: from_slices((IMAGES, LABELS)).take(0), "no images"),
    ],
)
def test_unusable_dataset_is_rejected(create_dataset, message, cache):
    with pytest.raises(FinetuneError, match=message):
        read_source(DataConfig(), cache, create_dataset())


def test_encoded_images_are_read_alone_or_in_lists(cache, tmp_path):
    encoded = encode_images()
    (path := tmp_path / "a.png").write_bytes(encoded[0])
    (consumed := io.BytesIO(encoded[0])).read()
    with path.open("rb") as file:
        forms = [encoded[0], memoryview(encoded[0]), consumed, file, tf.constant(encoded[0])]
        for images in (*forms, forms, (encoded[0], encoded[0])):
            count = len(images) if isinstance(images, list | tuple) else 1
            pixels = decode_samples(find_images(images, DataConfig(), cache))
            np.testing.assert_array_equal(pixels, IMAGES[[0] * count])
        assert next(find_images(file, DataConfig(), cache)).name == str(path)
    with path.open() as file, pytest.raises(FinetuneError, match="text mode"):
        next(find_images(file, DataConfig(), cache))


@pytest.mark.parametrize(
    "images", [IMAGES / 255, IMAGES / 127.5 - 1, IMAGES / 58 - 2, IMAGES - 120.0]
)
def test_normalized_training_arrays_are_rejected(images, cache):
    with pytest.raises(FinetuneError, match="takes 0 to 255"):
        convert_training_arrays(read_source(DataConfig(), cache, (images, LABELS)))


def test_dim_float_images_are_not_stretched_but_scans_keep_their_values(cache):
    dim = IMAGES // 2 + 20
    index = convert_training_arrays(read_source(DataConfig(), cache, (dim.astype("f4"), LABELS)))
    np.testing.assert_array_equal([sample.source for sample in index.samples], dim, strict=True)
    index = read_source(DataConfig(), cache, (IMAGES * 12.0 - 1000, LABELS))
    assert convert_training_arrays(index).samples == index.samples
