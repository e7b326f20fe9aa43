"""Verification of imported weights against the outputs from scripts/make_references.py."""

from pathlib import Path

import numpy as np

from finetune._internal.files import read_json
from finetune.backbones.backbone import Backbone
from finetune.errors import FinetuneError

OUTPUT_STRIDE = 16  # the references contain every sixteenth output
TOLERANCE = 1e-3


def create_test_pattern(size: int) -> np.ndarray:
    rows, columns, channels = np.indices((size, size, 3))
    return ((rows * (channels + 1) + columns * columns // 64 + 80 * channels) % 256).astype("u1")


def read_reference_outputs(revision: str | None) -> dict[str, list[float]] | None:
    """Return the source framework's outputs for the test pattern, if `revision` has any."""
    return read_json(Path(__file__).with_suffix(".json")).get(revision)


def verify_backbone(backbone: Backbone) -> str:
    """Raise if the outputs are wrong; otherwise return a description of what was checked."""
    weights, image = backbone.weights, create_test_pattern(backbone.size)
    features, inverted = backbone.graph.run(
        backbone.normalize_pixels(np.stack([image, ~image]))
    ).numpy()
    if not np.isfinite([features, inverted]).all():
        raise FinetuneError(f"{weights.source} gives outputs that are not finite.")
    if np.allclose(features, inverted):
        raise FinetuneError(f"{weights.source} gives the same output for different images.")
    if backbone.size != weights.size or not (expected := read_reference_outputs(weights.revision)):
        return "outputs are finite and depend on the input; these weights have no reference outputs"
    if (error := np.abs(features[::OUTPUT_STRIDE] - expected["features"]).max()) > TOLERANCE:
        raise FinetuneError(f"{weights.source} differs from its source framework by {error:.2g}.")
    return f"outputs match the source framework's within {error:.0e}"
