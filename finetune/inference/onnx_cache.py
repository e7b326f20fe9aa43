"""A run's backbones as cached ONNX files, so that prediction needs no TensorFlow."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from finetune._internal.files import compute_checksum
from finetune._internal.parallel import count_cores
from finetune.artifacts.keras_archive import read_branch_digests, read_head
from finetune.artifacts.network import Network
from finetune.artifacts.run_directory import RunDirectory
from finetune.artifacts.saved_run import SavedRun
from finetune.backbones.backbone import Backbone
from finetune.backbones.pooling import FeatureLayer
from finetune.cache.backbones import get_backbone_cache_config
from finetune.cache.shards import Cache, has_cached_file, open_cache_or_temporary
from finetune.config.schema import CacheConfig
from finetune.heads.decoder import ConvertedDecoder, DecoderHead
from finetune.heads.linear import LinearHead
from finetune.inference.mixed_precision import create_predictor
from finetune.inference.predictor import Predictor
from finetune.runtimes.base import UnsupportedLayerError
from finetune.runtimes.onnx_cache import OnnxBranch
from finetune.runtimes.onnx_session import OnnxSession

VERSION = 3  # raise it when the digests of `read_branch_digests` change


def load_onnx_predictor(
    run: SavedRun, cache: CacheConfig, dtypes: Sequence[str]
) -> Predictor | None:
    """Return None if the model has an unsupported layer, or if the cache cannot be written.

    `dtypes` has "float32" or "int8" for each backbone.
    """
    try:
        branches, head = _load_branches(run, cache)
        for branch, dtype in zip(branches, dtypes, strict=True):
            branch.get_session(dtype)
    except OSError, UnsupportedLayerError:
        return None
    predictor = create_predictor(
        Network(run.task, (), head, run.ood_head, run.metadata.int8_margin),
        dtypes,
        lambda index, pixels: branches[index].compute_features(pixels, dtypes[index]),
        lambda index, pixels: branches[index].compute_features(pixels, "float32"),
    )
    return replace(predictor, batch_size=2 * count_cores())


def cache_onnx_head(network: Network, directory: RunDirectory, cache: Cache) -> None:
    """Convert a saved decoder while TensorFlow is loaded, so that prediction need not load it."""
    if isinstance(network.head, DecoderHead):
        _get_decoder_file(cache, compute_checksum(directory.model), lambda: network.head)


def _get_decoder_file(cache: Cache, identity: str, load_head: Callable[[], Any]) -> Path:
    inputs = ["decoder", VERSION, identity]
    return cache.get_or_create_file("models", inputs, lambda file: load_head().write_onnx(file))


def _load_branches(run: SavedRun, config: CacheConfig) -> tuple[list[OnnxBranch], Any]:
    """A backbone that training converted is found by its digest. Any other is converted now."""

    def write_summary(file: BinaryIO) -> None:
        weights = vars(read_head(run.directory.model)) if run.task.head is LinearHead else {}
        np.savez(file, digests=read_branch_digests(run.directory.model), **weights)

    def load_source(index: int) -> tuple[Backbone, Sequence[FeatureLayer]]:
        branch = run.network.branches[index]
        return branch.backbone, branch.feature_layers

    with (
        open_cache_or_temporary(config) as cache,
        np.load(cache.get_or_create_file("models", [VERSION, run.identity], write_summary)) as file,
    ):
        digests = file["digests"].tolist()
        head: Any
        if run.task.head is LinearHead:
            head = LinearHead(file["kernel"], file["bias"])
        elif run.task.is_dense:
            path = _get_decoder_file(cache, run.identity, lambda: run.network.head)
            head = ConvertedDecoder(OnnxSession(path))
        else:
            head = run.network.head
    branches, shared_config = [], get_backbone_cache_config()
    for index, (digest, saved) in enumerate(zip(digests, run.metadata.backbones, strict=True)):
        is_custom = saved.name == "keras"
        branch = OnnxBranch(digest, saved.size, config, partial(load_source, index), is_custom)
        is_shared = has_cached_file(shared_config, "models", branch.get_cache_inputs("float32"))
        branches.append(replace(branch, cache_config=shared_config) if is_shared else branch)
    return branches, head
