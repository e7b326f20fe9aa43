"""The saved float32 model's predictions, at the speed of the machine's fastest precision."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from finetune.artifacts.network import Network
from finetune.inference.predictor import ModelOutputs, Predictor, compute_ood_flags
from finetune.runtimes import DEFAULT_RUNTIME, create_extractor
from finetune.runtimes.base import ONNX_PRECISIONS, FeatureExtractor, extract_batch

MIN_MARGIN = 0.3  # half precision very seldom moves a logit of a built-in backbone this far
FLOAT32_BATCH_SIZE = 4


def compute_float32_logits(
    network: Network,
    features: Sequence[np.ndarray],
    dtypes: Sequence[str],
    recompute_features: Callable[[int, np.ndarray], np.ndarray],
) -> np.ndarray:
    """Return logits (n, outputs) that give the same predictions as the float32 model.

    Args:
        features: For each branch, the features (n, d) that were computed in its entry of `dtypes`.
        recompute_features: Maps a branch's index and row indices to those rows in float32.
    """
    min_margin = (network.int8_margin or np.inf) if "int8" in dtypes else 0
    min_margin += MIN_MARGIN if {*dtypes} - {*ONNX_PRECISIONS} else 0
    logits = network.head.predict(np.hstack(features))
    borderline = np.flatnonzero(~(network.task.compute_margins(logits) >= min_margin))
    if len(borderline) and {*dtypes} != {"float32"}:
        float32_features = [
            rows[borderline] if dtype == "float32" else recompute_features(index, borderline)
            for index, (rows, dtype) in enumerate(zip(features, dtypes, strict=True))
        ]
        logits[borderline] = network.head.predict(np.hstack(float32_features))
    return logits


def create_extractors(
    network: Network, dtypes: Sequence[str], **options: Any
) -> list[FeatureExtractor]:
    """Return an extractor of each branch's features. `options` are those of `create_extractor`."""
    return [
        create_extractor(DEFAULT_RUNTIME, b.backbone, t, feature_layers=b.feature_layers, **options)
        for b, t in zip(network.branches, dtypes, strict=True)
    ]


def create_tensorflow_predictor(network: Network, dtypes: Sequence[str] | None) -> Predictor:
    """Without `dtypes`, the predictor computes in float32 and holds no copy of the weights."""
    float32 = ["float32"] * len(network.branches)
    backup = create_extractors(network, float32, track_weights=True, batch_size=FLOAT32_BATCH_SIZE)
    extractors = create_extractors(network, dtypes) if dtypes else backup

    return create_predictor(
        network,
        dtypes or float32,
        lambda index, pixels: extract_batch(extractors[index], pixels),
        lambda index, pixels: extract_batch(backup[index], pixels),
    )


def create_predictor(
    network: Network,
    dtypes: Sequence[str],
    extract: Callable[[int, np.ndarray], np.ndarray],
    extract_float32: Callable[[int, np.ndarray], np.ndarray],
) -> Predictor:
    """The two functions map a branch's index and images to features, in `dtypes` and in float32."""

    def extract_features(pixels: np.ndarray) -> list[np.ndarray]:
        return [extract(index, pixels) for index in range(len(dtypes))]

    def predict_with_flags(pixels: np.ndarray) -> ModelOutputs:
        features = extract_features(pixels)
        logits = compute_float32_logits(
            network, features, dtypes, lambda n, rows: extract_float32(n, pixels[rows])
        )
        outputs, x = network.task.apply_activation(logits), np.hstack(features)
        if not (ood_head := network.ood_head):
            return ModelOutputs(outputs)
        ood_flags = compute_ood_flags(ood_head.predict(x))
        return ModelOutputs(outputs, ood_flags, ood_head.compute_residuals(x))

    return Predictor(predict_with_flags, extract_features)
