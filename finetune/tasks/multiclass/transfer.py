"""Continuing from a previous run's classes."""

import numpy as np

from finetune.tasks.base import Calibration
from finetune.tasks.transfer import SharedOutputs


class SharedClasses(SharedOutputs):
    """A softmax determines only the differences between the logits of the shared classes."""

    def is_transferable(self) -> bool:
        return len(self.indices) >= 2

    def project_logits(self, logits: np.ndarray) -> np.ndarray:
        return super().project_logits(logits - logits[..., self.indices].mean(-1, keepdims=True))

    def compute_weight(self, labels: np.ndarray, previous_count: int) -> float:
        """The fraction is averaged over the shared classes."""
        class_size = previous_count / len(self.previous.classes)
        counts = np.bincount(labels, minlength=len(self.task.classes))[self.indices]
        return float(np.mean(class_size / (class_size + counts)))

    def match_scale(
        self, scores: np.ndarray, labels: np.ndarray, previous_logits: np.ndarray
    ) -> Calibration:
        # Ridge scores estimate probabilities. A few labels give no usable temperature, so this is
        # the inverse slope of the previous head's probabilities against its own logits.
        logits = self.project_logits(previous_logits)[:, self.indices].astype(float)
        covariance = np.vdot(logits, self.task.apply_activation(logits))
        return Calibration(self.task, float((np.vdot(logits, logits) + 1) / (covariance + 0.1)), 0)
