"""The summary of a prediction job: its labels, and whether it has shifted from the training data.

A change of lighting or camera moves every image a little, in one direction. Few images then exceed
the out-of-distribution threshold, but their mean moves. With the OOD head's residuals z_i, which
have the mean 0 on the training data, the fraction of the variance that is a common offset is

    shift = mean(cosine(z_i, z_j) for i != j) - sum_c p_c^2 / n_c.

The sum is the sampling error of the training mean, for images whose labels c have the fractions
p_c and n_c training images each. So the shift is near 0 for any number and any mix of images.
"""

from collections import Counter
from dataclasses import replace

import numpy as np

from finetune.errors import format_list
from finetune.heads.ood import OODHead
from finetune.inference.predictor import ModelOutputs, Predictor
from finetune.tasks import Task

MIN_SHIFT = 0.03
MIN_IMAGES_FOR_SHIFT = 20


class PredictionMonitor:
    """Accumulates the statistics of a predictor's outputs, in constant memory."""

    def __init__(self, task: Task, ood_head: OODHead | None) -> None:
        self._task, self._label_counts = task, Counter[str]()
        self._training_counts = ood_head.label_counts if ood_head else None
        self._ood_counts = Counter[bool]()
        self._residual_count, self._residual_sum = 0, np.zeros(1)

    def wrap_predictor(self, predictor: Predictor) -> Predictor:
        def predict_and_record(pixels: np.ndarray) -> ModelOutputs:
            self.record_outputs(outputs := predictor.predict_with_flags(pixels))
            return outputs

        return replace(predictor, predict_with_flags=predict_and_record)

    def record_outputs(self, outputs: ModelOutputs) -> None:
        self._label_counts.update(self._task.count_predictions(outputs.outputs))
        if outputs.ood_flags is not None:
            self._ood_counts.update(outputs.ood_flags.tolist())
        if (residuals := outputs.ood_residuals) is not None:
            # With unit length, a few extreme images cannot outweigh the batch.
            residuals = residuals / np.linalg.norm(residuals, axis=1, keepdims=True).clip(1e-12)
            self._residual_count += len(residuals)
            self._residual_sum = self._residual_sum + residuals.sum(0, dtype=float)

    def compute_shift(self) -> float | None:
        """Return None with too few images, or without an OOD head that supports the test."""
        if (count := self._residual_count) < MIN_IMAGES_FOR_SHIFT or self._training_counts is None:
            return None
        mean_cosine = (self._residual_sum @ self._residual_sum - count) / (count * (count - 1))
        # The offset gives equal fractions to a task that counts no labels.
        fractions = np.array([self._label_counts[name] for name in self._task.classes]) + 1e-9
        fractions /= fractions.sum()
        return float(mean_cosine - np.sum(fractions**2 / self._training_counts.clip(1)))

    def format_summary(self) -> list[str]:
        lines = []
        if counts := [f"{name} {n:,}" for name, n in self._label_counts.most_common() if n]:
            lines.append(f"Labels: {format_list(counts)}")
        if total := self._ood_counts.total():
            count = self._ood_counts[True]
            lines.append(f"Out of distribution: {count:,} ({count / total:.1%})")
        if (shift := self.compute_shift()) is not None and shift < MIN_SHIFT:
            lines.append(f"Distribution shift: none detected ({max(0, shift):.3f})")
        elif shift is not None:
            lines.append(
                f"Distribution shift: {shift:.3f}, above {MIN_SHIFT}. As a whole, these images "
                "differ from the training images, so the run's metrics may not hold for them."
            )
        return lines
