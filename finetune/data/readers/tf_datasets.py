"""A `tf.data.Dataset` from the Python API. It is iterated once, and its images go to disk."""

import io
import math
import os
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from finetune.config.schema import DataConfig
from finetune.data.images.raster import to_channels_last
from finetune.data.index import SPLIT_NAMES, Index, Sample, normalize_class_name
from finetune.data.readers import pixel_range
from finetune.data.readers.arrays import SampleFactory, decode_labels
from finetune.data.readers.cells import Label, serialize_labels
from finetune.data.readers.files.naming import format_splits
from finetune.errors import FinetuneError, create_unknown_value_error, format_list

_ORIGIN = "the tf.data.Dataset"
_DEFAULT_KEYS = {"image": ("image", "images", "img"), "label": ("label", "labels", "target")}
# Transformations that cannot change what a label means. `map` can.
_KEEPS_LABELS = re.compile("Batch|Unbatch|Cache|Filter|Options|Prefetch|Shard|Shuffle|Skip|Take")


def is_tf_dataset(value: Any) -> bool:
    """Test without importing TensorFlow, which a caller who has a dataset has imported."""
    module = getattr(sys.modules.get("tensorflow"), "data", None)
    return module is not None and isinstance(value, module.Dataset)


def has_tf_datasets(data: Any) -> bool:
    """Return whether `data` is a dataset, or a dict of datasets by split as from `tfds.load`."""
    values = data.values() if isinstance(data, Mapping) else [data]
    return bool(values) and all(map(is_tf_dataset, values))


def read_tf_datasets(data: Any, config: DataConfig, scratch: Path) -> Index:
    """Return the index of labeled data for which `has_tf_datasets` holds."""
    datasets = {None: data} if is_tf_dataset(data) else data
    for name in datasets.keys() - {None, *SPLIT_NAMES}:
        raise create_unknown_value_error("split", name, SPLIT_NAMES)
    factory, low, high = SampleFactory(scratch), math.inf, -math.inf
    samples: list[Sample] = []
    labels: list[Label] = []
    classes, are_codes = None, True
    for name, dataset in datasets.items():
        rows, split = [], SPLIT_NAMES.get(name or "") if len(datasets) > 1 else None
        for image, label in _iterate_examples(dataset, config, is_labeled=True):
            if isinstance(image, np.ndarray):
                if pixel_range.has_ambiguous_range(image) and not config.window:
                    low, high = pixel_range.extend_range((low, high), image)
                    image = pixel_range.round_pixels(image)
                image = _encode_image(image)
            samples.append(factory.create_sample(image, len(samples), split=split))
            rows.append(label)
        names = config.classes or _find_class_names(dataset) or classes
        names = names and [normalize_class_name(str(name)) for name in names]
        labels += _name_labels(rows, names) if rows else []
        classes = classes or names
        are_codes &= bool(names) or all(row.dtype.kind in "iu" or row.size > 1 for row in rows)
    if low <= high and not pixel_range.is_pixel_range(low, high):
        raise pixel_range.create_range_error(_ORIGIN, low, high)
    texts = serialize_labels(labels)
    samples = [Sample(s.name, s.source, t, s.split) for s, t in zip(samples, texts, strict=True)]
    free_text = not are_codes or any(text and text.startswith("[") for text in texts)
    layout = format_splits(dict.fromkeys(sample.split for sample in samples))
    return Index(_ORIGIN, samples, classes, free_text, layout)


def iterate_tf_images(dataset: Any, config: DataConfig) -> Iterator[Any]:
    """Yield the images alone, for prediction."""
    for image, _ in _iterate_examples(dataset, config, is_labeled=False):
        if isinstance(image, np.ndarray) and pixel_range.has_ambiguous_range(image):
            is_overshoot = pixel_range.is_pixel_range(image.min(), image.max())
            image = image.clip(0, 255) if is_overshoot and not config.window else image
        yield image


def _iterate_examples(
    dataset: Any, config: DataConfig, is_labeled: bool
) -> Iterator[tuple[Any, Any]]:
    """Yield each image (an array, encoded bytes or a path) and its label, without batches."""
    _check_finite(dataset)
    spec, _ = _split_element(dataset.element_spec, config, is_labeled)
    for element in dataset:
        images, labels = _split_element(element, config, is_labeled)
        rank = len(images.shape)
        if images.dtype == "string":
            is_batch = rank > 0
        elif rank == 3 and (images.shape[-1] or 0) > 4:  # grayscale images, or one with channels
            is_batch = images.shape[0] != 3 or (spec.shape.rank and spec.shape[0] is None)
            is_batch = is_batch and (labels is None or labels.shape[:1] == images.shape[:1])
        elif rank in (2, 3, 4):
            is_batch = rank == 4
        else:
            raise FinetuneError(
                f"{_ORIGIN} yields images of shape {images.shape}.\n"
                "Yield (height, width, channels), batches of that, or encoded images."
            )
        if is_batch and labels is not None and labels.shape[:1] != images.shape[:1]:
            raise FinetuneError(
                f"{_ORIGIN} yields {images.shape[0]} images with labels of shape {labels.shape}.\n"
                "Yield one label for each image."
            )
        images, labels = _list_rows(images, is_batch), _list_rows(labels, is_batch)
        for row, image in enumerate(images):
            if isinstance(image, bytes) and os.path.isfile(image[:4096]):  # noqa: PTH113
                image = os.fsdecode(image)
            yield image, np.array(labels[row]) if labels else None


def _list_rows(tensor: Any, is_batch: bool) -> list[Any]:
    if tensor is None:
        return []
    if hasattr(tensor, "to_tensor"):  # a ragged batch holds images of several sizes
        rows = tensor if is_batch else [tensor]
        return [(row.to_tensor() if hasattr(row, "to_tensor") else row).numpy() for row in rows]
    return list(tensor.numpy()) if is_batch else [tensor.numpy()]


def _split_element(element: Any, config: DataConfig, is_labeled: bool) -> tuple[Any, Any]:
    """Return the images and the labels of an element or of its spec."""
    if hasattr(element, "_asdict"):
        element = element._asdict()
    if isinstance(element, Mapping):
        element = (element, element)
    items = element if isinstance(element, tuple) else (element,)
    if is_labeled and len(items) != 2:
        raise FinetuneError(
            f"{_ORIGIN} yields {'no labels' if len(items) < 2 else f'{len(items)} values'}.\n"
            "Yield (images, labels) without sample weights, or dicts with image and label."
        )
    images = _select_feature(items[0], "image", config.image_key)
    return images, _select_feature(items[1], "label", config.label_key) if is_labeled else None


def _select_feature(value: Any, role: str, explicit_key: str | None) -> Any:
    if isinstance(value, Mapping):
        keys = [explicit_key] if explicit_key else _DEFAULT_KEYS[role]
        if not (key := next((key for key in keys if key in value), None)):
            raise FinetuneError(
                f'{_ORIGIN} has no "{keys[0]}". Its keys: {format_list(value, 20)}.\n'
                f"Choose one with data.{role}_key=KEY."
            )
        value = value[key]
    if isinstance(value, Mapping | tuple):
        raise FinetuneError(f"{_ORIGIN} yields {len(value)} tensors as the {role}. Yield one.")
    return value


def _iterate_upstream(dataset: Any) -> Iterator[Any]:
    """Yield `dataset` and the chain of datasets that it was derived from."""
    yield dataset
    inputs: list[Any] = getattr(dataset, "_inputs", list)()
    if len(inputs) == 1:
        yield from _iterate_upstream(inputs[0])


def _check_finite(dataset: Any) -> None:
    """`filter` and `unbatch` hide an infinite cardinality, so their inputs are checked too."""
    import tensorflow as tf

    for source in _iterate_upstream(dataset):
        if (cardinality := source.cardinality()) == tf.data.INFINITE_CARDINALITY:
            raise FinetuneError(f"{_ORIGIN} is infinite. Remove repeat(), or add take(COUNT).")
        if cardinality >= 0 or "Take" in type(source).__name__:
            return


def _find_class_names(dataset: Any) -> list[str] | None:
    """Keras sets `class_names` on the dataset that it returns, and every method drops it."""
    for source in _iterate_upstream(dataset):
        if (names := getattr(source, "class_names", None)) is not None:
            return list(names)
        if not _KEEPS_LABELS.search(type(source).__name__):
            break
    return None


def _name_labels(rows: list[np.ndarray], classes: list[str] | None) -> list[Label]:
    """Decode class indices, one-hot or multi-hot rows, strings or numbers."""
    if len({row.shape for row in rows}) > 1:
        return decode_labels([row.tolist() for row in rows])
    labels = np.stack(rows)
    if labels.dtype.kind not in "biuf":
        return decode_labels(labels.tolist() if labels[0].size > 1 else labels)
    if labels[0].size > 1:
        if classes and len(classes) != labels.shape[-1]:
            raise _create_class_count_error(f"label rows of length {labels.shape[-1]}", classes)
        return decode_labels(labels, classes)
    if not classes:
        return decode_labels(labels)
    values = labels.ravel().tolist()
    for value in {*values} - {-1, *range(len(classes))}:
        raise _create_class_count_error(f"the label {value}", classes)
    return [None if value < 0 else classes[int(value)] for value in values]


def _create_class_count_error(found: str, classes: list[str]) -> FinetuneError:
    return FinetuneError(
        f"{_ORIGIN} has {found}, but {len(classes)} class names ({format_list(classes)}).\n"
        "Set data.classes to one name for each class index."
    )


def _encode_image(image: np.ndarray) -> bytes:
    """Encode losslessly, in the fastest format that holds the dtype and the channels."""
    file, image = io.BytesIO(), np.atleast_3d(to_channels_last(image))
    channel_count = image.shape[-1]
    image = image[..., 0] if channel_count == 1 else image
    if image.dtype in (np.uint8, bool) and channel_count <= 4 and image.size:
        Image.fromarray(image).save(file, "bmp" if channel_count in (1, 3) else "png")
    else:
        import tifffile

        photometric = "rgb" if channel_count in (3, 4) else "minisblack"
        layout = "contig" if channel_count > 1 else None
        tifffile.imwrite(file, image, photometric=photometric, planarconfig=layout)
    return file.getvalue()
