"""A backbone's pooled features as cached ONNX files, which run without TensorFlow."""

import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

import numpy as np

from finetune._internal.tensorflow_setup import load_tensorflow
from finetune.backbones.backbone import Backbone
from finetune.backbones.pooling import FeatureLayer
from finetune.cache.shards import Cache, open_cache_or_temporary
from finetune.config.schema import CacheConfig
from finetune.runtimes.base import UnsupportedLayerError
from finetune.runtimes.calibration import create_synthetic_images
from finetune.runtimes.onnx_session import FEATURES_NAME, OnnxSession

VERSION = 2  # raise it when the conversion or the quantization changes
_CALIBRATION_IMAGE_COUNT = 8


@dataclass(eq=False)
class OnnxBranch:
    """Converts on first use, to a model from uint8 images of any size to features (n, width).

    Args:
        digest: A hash of the Keras model that is converted.
        load_source: Returns that model's backbone and feature layers, on a cache miss.
        is_verified: Compare the converted model with Keras, for layers that no test covers.
    """

    digest: str
    input_size: int
    cache_config: CacheConfig
    load_source: Callable[[], tuple[Backbone, Sequence[FeatureLayer]]]
    is_verified: bool = False
    _sessions: dict[str, OnnxSession] = field(default_factory=dict)

    def get_cache_inputs(self, dtype: str) -> list[object]:
        return ["onnx", VERSION, self.digest, dtype]

    def get_session(self, dtype: str) -> OnnxSession:
        """`dtype` is "float32" or "int8". Raises `UnsupportedLayerError`."""
        if dtype not in self._sessions:
            with open_cache_or_temporary(self.cache_config) as cache:
                path = self._get_file(cache, dtype)
                if not path.stat().st_size:
                    raise UnsupportedLayerError("this backbone cannot be converted to ONNX.")
                self._sessions[dtype] = OnnxSession(path, is_int8=dtype == "int8")
        return self._sessions[dtype]

    def compute_features(self, pixels: np.ndarray, dtype: str) -> np.ndarray:
        return self.get_session(dtype)(pixels)[FEATURES_NAME]

    def _get_file(self, cache: Cache, dtype: str) -> Path:
        writers: dict[str, Callable[[BinaryIO], None]] = {
            "float32": self._write_float32,
            "int8": lambda file: self._write_int8(self._get_file(cache, "float32"), file),
        }
        return cache.get_or_create_file("models", self.get_cache_inputs(dtype), writers[dtype])

    def _write_float32(self, file: BinaryIO) -> None:
        """An empty file records that the backbone cannot be converted."""
        load_tensorflow()
        from finetune.runtimes.onnx import write_feature_model

        try:
            write_feature_model(*self.load_source(), file, self.is_verified)
        except UnsupportedLayerError:
            file.truncate(0)

    def _write_int8(self, float32_path: Path, file: BinaryIO) -> None:
        from finetune.runtimes.onnx_quantization import quantize_matmuls_dynamically

        shutil.copyfile(float32_path, path := Path(file.name))
        images = create_synthetic_images(_CALIBRATION_IMAGE_COUNT, self.input_size)
        quantize_matmuls_dynamically(path, images)


class CachedOnnxExtractor:
    """The `FeatureExtractor` of an `OnnxBranch`. It loads the model for its first batch."""

    def __init__(self, branch: OnnxBranch, dtype: str, width: int, batch_size: int) -> None:
        self._branch, self._dtype, self.batch_size = branch, dtype, batch_size
        self.identity, self.input_size = branch.get_cache_inputs(dtype), branch.input_size
        self.output_shape: tuple[int, ...] = (width,)

    def extract(self, batches: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        outputs = self._branch.get_session(self._dtype).stream(map(np.asarray, batches))
        return (output[FEATURES_NAME] for output in outputs)
