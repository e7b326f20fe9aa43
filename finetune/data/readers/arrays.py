"""In-memory images and labels from the Python API, and the demo dataset."""

import io
import os
import uuid
from collections.abc import Iterable, Iterator, Sized
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from finetune.data.images.raster import is_one_image
from finetune.data.index import Index, Sample, Span
from finetune.data.readers.cells import Label, decode_label_matrix, serialize_labels, to_label
from finetune.data.readers.formats.frames import is_frame
from finetune.errors import FinetuneError

EncodedImage = bytes | bytearray | memoryview


class SampleFactory:
    """Wraps Python objects as samples. Encoded images go to a file, and decode as files do."""

    def __init__(self, scratch: Path) -> None:
        self._path = scratch / uuid.uuid4().hex

    def create_sample(
        self, image: Any, index: int, label: str | None = None, split: str | None = None
    ) -> Sample:
        name = f"#{index}"
        if isinstance(image, str | os.PathLike):
            return Sample(os.fspath(image), os.fspath(image), label, split)
        if hasattr(image, "read"):
            name = image.name if isinstance(getattr(image, "name", None), str) else name
            image = _read_file_object(image, name)
        elif _is_string_tensor(image):
            image = image.numpy()
        if isinstance(image, EncodedImage):
            with self._path.open("ab") as file:
                span = Span(str(self._path), file.tell(), file.write(image))
            return Sample(name, span, label, split)
        source = image if isinstance(image, Image.Image) else np.asarray(image)
        return Sample(name, source, label, split)


def is_pair(value: Any) -> bool:
    """Return whether `value` is `(images, labels)`, as opposed to two images."""
    if not isinstance(value, tuple) or len(value) != 2:
        return False
    if not all(isinstance(item, Sized) and not isinstance(item, str) for item in value):
        return False
    if any(isinstance(item, EncodedImage) or _is_string_tensor(item) for item in value):
        return False
    images, labels = value
    return len(images) == len(labels) and (
        getattr(labels, "ndim", 1) == 1 or not (_is_one_image(images) or labels.ndim > 2)
    )


def read_arrays(images: Any, labels: Any, scratch: Path) -> Index:
    if len(images) != len(labels):
        raise FinetuneError(
            f"expected one label for each of {len(images)} images, not {len(labels)} labels."
        )
    texts = serialize_labels(decode_labels(labels))
    samples = [
        *map(SampleFactory(scratch).create_sample, images, range(len(texts)), texts, strict=True)
    ]
    return Index("the given arrays", samples, free_text=True, layout="no predefined splits")


def decode_labels(labels: Any, names: list[str] | None = None) -> list[Label]:
    """Decode one label for each image, or a matrix of 0 and 1 whose columns are `names`."""
    names = [*map(str, labels.columns)] if is_frame(labels) else names
    if getattr(labels, "ndim", 1) == 1:
        rows = list(labels)
        return decode_label_matrix(rows) or [*map(to_label, rows)]
    matrix = np.asarray(labels)
    if matrix.shape[1:] == (1,):
        return [*map(to_label, matrix[:, 0])]
    if matrix.ndim > 2 or not (decoded := decode_label_matrix(list(matrix), names)):
        raise FinetuneError(
            f"expected one label for each of {len(matrix)} images, or a row of 0 and 1, not labels "
            f"of shape {matrix.shape} with other values."
        )
    return decoded


def load_demo_index(scratch: Path) -> Index:
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = np.round(digits.images * 255 / 16).astype(np.uint8)
    index = read_arrays(images, digits.target, scratch)
    origin = "the demo set (scikit-learn's handwritten digits)"
    return replace(index, origin=origin, free_text=False)


def create_samples(images: Any, scratch: Path) -> Iterator[Sample]:
    """Lazily wrap one image, or an iterable of images, as unlabeled samples."""
    batch, factory = [images] if _is_one_image(images) else images, SampleFactory(scratch)
    if not isinstance(batch, Iterable) and not hasattr(batch, "__getitem__"):
        raise FinetuneError(
            f"images must be a path, an array, bytes, a file object or a list, not {images!r}."
        )
    return (factory.create_sample(image, index) for index, image in enumerate(batch))


def _is_one_image(value: Any) -> bool:
    is_encoded = hasattr(value, "read") or _is_string_tensor(value)
    return is_encoded or isinstance(value, Image.Image | EncodedImage) or is_one_image(value)


def _is_string_tensor(value: Any) -> bool:
    """Return whether `value` is a scalar such as `tf.io.read_file` returns."""
    return (
        hasattr(value, "numpy") and str(value.dtype) == "<dtype: 'string'>" and not len(value.shape)
    )


def _read_file_object(file: Any, name: str) -> bytes:
    """Read the whole file, as Pillow does, and restore its position if it has one."""
    if isinstance(file, io.TextIOBase) or getattr(file, "closed", False):
        raise FinetuneError(f'the file object {name} is closed or in text mode. Open it with "rb".')
    if not (hasattr(file, "seekable") and file.seekable()):
        return bytes(file.read())
    position = file.tell()
    file.seek(0)
    content = bytes(file.read())
    file.seek(position)
    return content
