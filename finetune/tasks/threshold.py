"""What `threshold` needs of a task: a binary decision that one bias of the head controls."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

MIN_PROBABILITY = 1e-30


@dataclass(frozen=True)
class Threshold(ABC):
    output_index: int
    is_inverted: bool = False  # whether the positives are the images without this output's label

    @abstractmethod
    def find_positives(self, labels: np.ndarray) -> np.ndarray:
        """Return the mask (n,) of the positive images, from true or predicted labels."""

    @abstractmethod
    def compute_margins(self, outputs: np.ndarray) -> np.ndarray:
        """Return each image's log odds of being positive, of shape (n,)."""

    @abstractmethod
    def shift_outputs(self, outputs: np.ndarray, shift: float) -> np.ndarray:
        """Return the outputs of the head after `shift` is added to the bias of `output_index`."""


def compute_log(probabilities: np.ndarray) -> np.ndarray:
    return np.log(probabilities.astype(float).clip(MIN_PROBABILITY))
