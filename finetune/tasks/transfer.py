"""How the outputs of a previous run's task correspond to those of a new task."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from finetune.heads.linear import LinearHead
from finetune.tasks.base import Calibration, Task


@dataclass(frozen=True)
class SharedOutputs:
    """The outputs that two tasks of one type both have. `Task.shared_outputs_class` extends it."""

    task: Any
    previous: Any
    indices: list[int]  # in `task`
    previous_indices: list[int]

    @staticmethod
    def find(task: Task, previous: Task) -> SharedOutputs | None:
        """Match outputs by name. Return None if the previous head predicts nothing of use."""
        if type(task) is not type(previous) or task.head is not LinearHead:
            return None
        known = {name: index for index, name in enumerate(previous.classes)}
        pairs = {index: known[name] for index, name in enumerate(task.classes) if name in known}
        outputs_class = task.shared_outputs_class or SharedOutputs
        outputs = outputs_class(task, previous, [*pairs], [*pairs.values()])
        return outputs if outputs.is_transferable() else None

    def is_transferable(self) -> bool:
        return bool(self.indices)

    def convert_head(self, head: LinearHead) -> LinearHead:
        """Return the previous head with the new task's outputs and units. New outputs are 0."""
        values = np.zeros((len(head.kernel) + 1, len(self.task.classes)), np.float32)
        values[:, self.indices] = np.vstack([head.kernel, head.bias])[:, self.previous_indices]
        return LinearHead(values[:-1], values[-1])

    def project_logits(self, logits: np.ndarray) -> np.ndarray:
        """Keep only the part of `logits` that the previous head determines."""
        projected = np.zeros_like(logits)
        projected[..., self.indices] = logits[..., self.indices]
        return projected

    def compute_weight(self, labels: np.ndarray, previous_count: int) -> float:
        """Return the previous head's fraction of all training images."""
        return previous_count / (previous_count + len(labels))

    def match_scale(
        self, scores: np.ndarray, labels: np.ndarray, previous_logits: np.ndarray
    ) -> Calibration:
        """Return the map from the new head's `scores` to logits on the previous head's scale."""
        return self.task.calibrate(scores, labels, False)

    def shrink_calibration(self, calibration: Calibration, weight: Any) -> Calibration:
        """Move `calibration` of blended logits toward the previous run's, by `weight`."""
        task, scale, shift = calibration
        return Calibration(task, weight + (1 - weight) * scale, (1 - weight) * shift)
