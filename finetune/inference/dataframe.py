"""The predictions of the Python API: a list that converts to a DataFrame."""

from collections.abc import Iterable
from typing import Any

from finetune.errors import import_extra
from finetune.inference.prediction import build_header, build_rows
from finetune.tasks import Task


class Predictions(list[Any]):
    def __init__(self, predictions: Iterable[Any], task: Task, top_k: int) -> None:
        super().__init__(predictions)
        self._task, self._header = task, build_header(task, top_k)

    def to_frame(self) -> Any:
        """Return a pandas DataFrame with the columns of the predict command."""
        rows = [row for item in self for row in build_rows(self._task, item, len(self._header))]
        frame = import_extra("pandas", "pandas").DataFrame(rows, columns=self._header)
        return frame.astype({"unfamiliar": "boolean"})
