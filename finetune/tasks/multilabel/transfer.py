"""Continuing from a previous run's tags."""

from dataclasses import replace
from typing import Any

import numpy as np

from finetune.tasks.base import Calibration
from finetune.tasks.transfer import SharedOutputs


class SharedTags(SharedOutputs):
    def shrink_calibration(self, calibration: Calibration, weight: Any) -> Calibration:
        """Only the shared tags move, and their thresholds move with them."""
        task: Any = calibration.task
        weights, thresholds = np.zeros(len(task.classes), "f4"), np.array(task.thresholds)
        weights[self.indices] = weight
        previous_thresholds = np.take(self.previous.thresholds, self.previous_indices)
        thresholds[self.indices] += weight * (previous_thresholds - thresholds[self.indices])
        task = replace(task, thresholds=tuple(thresholds.tolist()))
        return super().shrink_calibration(calibration._replace(task=task), weights)
