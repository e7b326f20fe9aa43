"""Everything that depends on the kind of label. No other package asks which task it has."""

from typing import Any

from finetune.tasks.anomaly.task import Anomaly
from finetune.tasks.base import Task
from finetune.tasks.detection.task import Detection
from finetune.tasks.multiclass.task import Multiclass
from finetune.tasks.multilabel.task import Multilabel
from finetune.tasks.regression.task import Regression
from finetune.tasks.segmentation.task import Segmentation

TASKS: dict[str, type[Task]] = {
    task.name: task
    for task in (Multiclass, Multilabel, Regression, Anomaly, Segmentation, Detection)
}


def load_task(metadata: dict[str, Any]) -> Task:
    """Return the task that a model.json describes. Format 1 had only multiclass."""
    return TASKS[metadata.get("task", Multiclass.name)].from_json(metadata)
