"""What `explain` needs of a task: which function of the logits a saliency map shows."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from finetune.tasks.parsing import find_output_index


@dataclass(frozen=True)
class Explainer:
    """Explains one output. An `output_index` of None stands for each image's highest output."""

    classes: tuple[str, ...]

    is_signed: ClassVar[bool] = False  # whether regions that lower the output are salient too

    def get_output_index(self, label: str) -> int:
        """Return the index of the output that the `label` setting names."""
        return find_output_index(self.classes, label)

    def compute_logit_weights(self, logits: np.ndarray, output_index: int | None) -> np.ndarray:
        """Return weights (n, outputs), whose dot product with the logits is to be explained."""
        indices = logits.argmax(1) if output_index is None else np.full(len(logits), output_index)
        return (indices[:, None] == np.arange(logits.shape[1])).astype(np.float32)

    def describe_output(self, output: np.ndarray, output_index: int | None) -> dict[str, object]:
        """Return the columns of heatmaps.csv that say what one image's map explains."""
        index = int(output.argmax()) if output_index is None else output_index
        return {"label": self.classes[index], "confidence": round(float(output[index]), 6)}
