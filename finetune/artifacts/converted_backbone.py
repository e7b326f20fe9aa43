"""A pretrained backbone that is converted once for each machine, and then needs no TensorFlow."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

from finetune._internal.console import log
from finetune._internal.files import compute_checksum
from finetune._internal.tensorflow_setup import load_tensorflow, use_float32_policy
from finetune.artifacts.keras_archive import SerializedBranch, compute_model_digest, serialize_model
from finetune.artifacts.network import Branch
from finetune.backbones.backbone import Backbone, LazyBackbone, build_backbone
from finetune.backbones.hub import Checkpoint
from finetune.backbones.pooling import FeatureGroup, FeatureLayer
from finetune.backbones.pyramid import (
    FeatureMap,
    Pyramid,
    PyramidBackbone,
    build_pretrained_pyramid,
)
from finetune.cache.backbones import get_backbone_cache_config
from finetune.cache.shards import open_cache_or_temporary
from finetune.runtimes.onnx_cache import OnnxBranch

VERSION = 1  # raise it when an architecture, the feature groups or `Branch.build_model` change
_DESCRIPTION = "description"  # the JSON dataset beside the weights in the cached HDF5 file


class ConvertedBackbone(LazyBackbone):
    """It must stay frozen. Only `graph`, or a file that the cache lacks, loads TensorFlow."""

    def __init__(self, checkpoint: Checkpoint, size: int, pyramid: Pyramid | None = None) -> None:
        shape = pyramid.shape if pyramid else (size, size)
        super().__init__(lambda: self._source.graph, checkpoint.weights, shape)
        self._checkpoint, self._pyramid = checkpoint, pyramid

    @cached_property
    def _source(self) -> Backbone:
        load_tensorflow()
        if self._pyramid:
            return build_pretrained_pyramid(self._checkpoint, self._pyramid)
        return build_backbone(self._checkpoint, self.size)

    @property
    def maps(self) -> tuple[FeatureMap, ...]:
        """Those of `PyramidBackbone`."""
        return tuple(FeatureMap(*map(tuple, entry)) for entry in self._description["maps"])

    @cached_property
    def feature_groups(self) -> list[FeatureGroup]:
        return [
            FeatureGroup(name, tuple(FeatureLayer(*layer) for layer in layers), prior)
            for name, layers, prior in self._description["groups"]
        ]

    def get_feature_width(self, layer: FeatureLayer) -> int:
        return self._description["widths"][self.feature_layers.index(layer)]

    @cached_property
    def onnx(self) -> OnnxBranch:
        """The ONNX models of all of `feature_layers`."""
        return OnnxBranch(
            self._description["digest"],
            self.size,
            get_backbone_cache_config(),
            lambda: (self._source, self.feature_layers),
        )

    @contextmanager
    def open_serialized(self, name: str) -> Iterator[SerializedBranch]:
        """Yield the Keras model of the branch `name`, which has all of `feature_layers`."""
        with self._open_file() as path:
            config = self._description["config"] | {"name": name}
            yield SerializedBranch(config, path, self._description["keras_version"])

    @cached_property
    def _description(self) -> dict[str, Any]:
        import h5py

        with self._open_file() as path, h5py.File(path, "r", locking=False) as file:
            return json.loads(file[_DESCRIPTION][()])

    @contextmanager
    def _open_file(self) -> Iterator[Path]:
        local_files = [] if self.weights.revision else self._checkpoint.fetch_shards()
        checksums = [*map(compute_checksum, local_files)]
        inputs = [VERSION, asdict(self._checkpoint), self.size, self._pyramid, checksums]
        with open_cache_or_temporary(get_backbone_cache_config()) as cache:
            yield cache.get_or_create_file("models", inputs, self._write_file)

    @use_float32_policy()
    def _write_file(self, file: BinaryIO) -> None:
        import h5py

        size = "{1}x{0}".format(*self.shape) if self._pyramid else self.size
        log.info(f"Converting {self.weights.source} at {size} pixels, once on this machine.")
        backbone = self._source
        model = Branch("branch", backbone, backbone.feature_layers).build_model()
        config, path, keras_version = serialize_model(model, Path(f"{file.name}.weights.h5"))
        with h5py.File(path, "r+") as weights:
            description = {
                "groups": backbone.feature_groups,
                "widths": [*map(backbone.get_feature_width, backbone.feature_layers)],
                "maps": backbone.maps if isinstance(backbone, PyramidBackbone) else (),
                "config": config,
                "digest": compute_model_digest(config, weights),
                "keras_version": keras_version,
            }
            weights[_DESCRIPTION] = json.dumps(description)
        with path.open("rb") as source:
            shutil.copyfileobj(source, file)


def get_converted_backbone(branch: Branch) -> ConvertedBackbone | None:
    """Return the backbone of `branch`, if its converted files compute the branch's features."""
    backbone = branch.backbone
    if isinstance(backbone, ConvertedBackbone) and branch.feature_layers == backbone.feature_layers:
        return backbone
    return None
