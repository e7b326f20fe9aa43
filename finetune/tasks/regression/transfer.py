"""Continuing from a previous run's value."""

from dataclasses import replace
from typing import Any

from finetune.heads.linear import LinearHead
from finetune.tasks.base import Calibration
from finetune.tasks.transfer import SharedOutputs

# Beyond these, two regression tasks predict different quantities.
_MAX_MEAN_SHIFT, _MAX_DEVIATION_RATIO = 3, 10


class SharedValue(SharedOutputs):
    def is_transferable(self) -> bool:
        low, high = sorted([self.task.deviation, self.previous.deviation])
        is_shifted = abs(self.task.mean - self.previous.mean) > _MAX_MEAN_SHIFT * high
        return not is_shifted and high <= _MAX_DEVIATION_RATIO * low

    def convert_head(self, head: LinearHead) -> LinearHead:
        task, previous = self.task, self.previous
        shift = (previous.mean - task.mean) / task.deviation
        return super().convert_head(head).rescale(previous.deviation / task.deviation, shift)

    def shrink_calibration(self, calibration: Calibration, weight: Any) -> Calibration:
        """The bounds cover the labels of both runs."""
        task: Any = calibration.task
        bounds = tuple(
            None if new is None or old is None else select(new, old)
            for select, new, old in zip((min, max), task.bounds, self.previous.bounds, strict=True)
        )
        calibration = calibration._replace(task=replace(task, bounds=bounds))
        return super().shrink_calibration(calibration, weight)
