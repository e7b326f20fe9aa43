"""The features of any images, at any layer, streamed to an HDF5 file."""

import os
from collections.abc import Iterable, Sequence
from itertools import batched
from pathlib import Path

import h5py
import numpy as np

from finetune._internal.console import log, log_warning
from finetune._internal.files import write_output
from finetune._internal.hdf5 import create_hdf5
from finetune.backbones.backbone import Backbone
from finetune.data.images.decode import Decoder
from finetune.data.index import Sample
from finetune.errors import FinetuneError
from finetune.inference.prediction import run_model
from finetune.runtimes import DEFAULT_RUNTIME, create_extractor
from finetune.runtimes.base import extract_batch


def write_embeddings(
    backbones: Sequence[Backbone],
    decoder: Decoder,
    samples: Iterable[Sample],
    path: Path,
    layer: str | None,
    pool: bool,
    dtype: str,
) -> None:
    """Write all backbones' outputs, concatenated, or the first one's `layer` or feature map."""
    graph = backbones[0].graph
    if not (stop := graph.find_split_index(layer or ("all" if pool else [*graph.blocks][-1]))):
        raise FinetuneError(f"layer={layer} is the image itself. Choose a block.")
    backbones, end = (backbones, None) if stop == len(graph) else (backbones[:1], stop)
    extractors = [create_extractor(DEFAULT_RUNTIME, b, dtype, stop=end) for b in backbones]
    spatial_shape = extractors[0].output_shape[:-1]
    axes = tuple(range(1, len(spatial_shape) + 1)) if pool else ()
    shape = (*spatial_shape[len(axes) :], sum(e.output_shape[-1] for e in extractors))

    def embed_batch(pixels: np.ndarray) -> np.ndarray:
        return np.concatenate([extract_batch(e, pixels).mean(axes) for e in extractors], -1)

    with write_output(path) as temporary_path, create_hdf5(temporary_path) as (file, check_written):
        sources = "+".join(backbone.weights.source for backbone in backbones)
        file.attrs.update(format=1, weights=sources, layer=graph.calls[stop - 1].op.name)
        layout = {"maxshape": (None, *shape), "chunks": (1 if len(shape) > 1 else 64, *shape)}
        features = file.create_dataset("features", (0, *shape), "f4", **layout)
        paths = file.create_dataset("paths", (0,), h5py.string_dtype(), maxshape=(None,))
        results = run_model(samples, decoder, embed_batch, "Embedding")
        for batch in batched(results, 32, strict=False):
            rows = []
            for sample, output, *_ in batch:
                if isinstance(output, str):
                    log_warning(f"skipped {sample.name}: {output}")
                else:
                    rows.append((os.fsencode(sample.name), output))
            for dataset, values in zip((paths, features), zip(*rows, strict=True), strict=False):
                dataset.resize(len(dataset) + len(rows), 0)
                dataset[-len(rows) :] = np.array(values, dataset.dtype)
            check_written()
        if not (row_count := len(paths)):
            raise FinetuneError("none of the images can be read.")
    log.info(f"Wrote features of shape {(row_count, *shape)} to {path}")
