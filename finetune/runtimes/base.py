"""The interface of a runtime: an implementation that runs a frozen backbone."""

from collections.abc import Iterable, Iterator
from typing import Protocol

import numpy as np

from finetune.errors import FinetuneError

ONNX_PRECISIONS = ("float32", "int8")
MAX_ONNX_PARAMETERS = 500_000_000  # in float32, since a protobuf message holds at most 2 GB


class UnsupportedLayerError(FinetuneError):
    """A layer, or an option of one, has no ONNX conversion here."""


class FeatureExtractor(Protocol):
    """Streams batches of images to batches of features, pooled or as feature maps."""

    identity: list[object]  # the cache key: all that the features depend on, except the images
    input_size: int  # the backbone's image size, to which larger images are resized
    output_shape: tuple[int, ...]  # of one image's features at `input_size`
    batch_size: int  # the batch length at which no computation is wasted on padding

    def extract(self, batches: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        """Yield float32 features (n, *output_shape) for each uint8 batch (n, size, size, 3).

        An image's features must not depend on the other images of its batch.
        """


def extract_batch(extractor: FeatureExtractor, batch: np.ndarray) -> np.ndarray:
    return next(extractor.extract([batch]))
