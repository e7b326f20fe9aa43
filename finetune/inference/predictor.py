"""A whole model, in any runtime."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from finetune.runtimes import BATCH_SIZE

OOD_OUTPUT = "unfamiliar"  # the name of a model's out-of-distribution (OOD) flags


class ModelOutputs(NamedTuple):
    outputs: np.ndarray
    ood_flags: np.ndarray | None = None  # None from a model without an OOD head
    ood_residuals: np.ndarray | None = None  # of `OODHead.compute_residuals`; None from an export


@dataclass(frozen=True)
class Predictor:
    """A function from decoded uint8 images (n, size, size, 3) to the task's outputs."""

    predict_with_flags: Callable[[np.ndarray], ModelOutputs]
    extract_features: Callable[[np.ndarray], object] | None = None  # runs only the backbones
    batch_size: int = BATCH_SIZE  # the least at which they reach their full speed

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        return self.predict_with_flags(pixels).outputs


def compute_ood_flags(scores: Any) -> Any:
    """Return the flags (n,) of an OOD head's scores (n, 1), as an array or a tensor."""
    return scores[:, 0] > 1
