"""The interface of a dense task, whose model returns a grid of outputs for each image.

A grid is too large to keep for every image, so evaluation reduces it and the image's target to a
summary: a short vector from which the metrics of any set of images follow. Wherever `Task` takes
the `outputs` of scored images, a dense task takes their summaries, so that intervals, the report
and `compare` need no other code.
"""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, NoReturn, Self

import numpy as np
from PIL import Image

from finetune.data.images.geometry import Shape
from finetune.data.index import Index
from finetune.data.targets import StoredRegions, Target, hash_regions
from finetune.data.views import DenseView
from finetune.errors import FinetuneError
from finetune.heads.decoder import DecoderHead
from finetune.tasks.base import Calibration, Groups, Prediction, Task
from finetune.tasks.metrics import Metrics, Table

type Size = tuple[int, int]  # the width and the height of an upright image

_MIN_ERROR_CHANGE = 0.1  # of one image, for `compare` to list it


class Resolution(NamedTuple):
    """The side of the input, in cells of the coarsest feature map, if the input were square."""

    preferred: float
    required: float = 0  # with fewer, the smallest regions would vanish


class Schedule(NamedTuple):
    epoch_count: int
    view_count: int = 1  # the cached views of each image, the image itself included
    has_sufficient_labels: bool = False  # for a decoder on a small backbone alone


@dataclass(frozen=True)
class DenseTask(Task):
    is_dense = True
    stride: ClassVar[int | None] = None  # of the decoder's output; None for a memory bank

    @abstractmethod
    def choose_resolution(self, targets: Sequence[Target]) -> Resolution:
        """Return the resolution that the training targets need."""

    @abstractmethod
    def summarize_output(self, output: np.ndarray, target: Target) -> np.ndarray:
        """Return the summary of one image, whose first value is its error from 0 to 1."""

    @abstractmethod
    def format_output(self, summary: np.ndarray) -> str:
        """Return an image's prediction as `str(target)` would."""

    @abstractmethod
    def draw_target(self, image: Image.Image, target: Target) -> Image.Image:
        """Return a copy of the whole, upright `image` with `target` drawn over it."""

    @abstractmethod
    def draw_overlay(self, image: Image.Image, target: Target, output: np.ndarray) -> Image.Image:
        """Return the report's overlay of `target` and `output`."""

    @abstractmethod
    def draw_map(self, prediction: Any, load_image: Callable[[], Image.Image]) -> Image.Image:
        """Return the image that `maps=` writes."""

    @abstractmethod
    def describe_postprocessing(self) -> list[str]:
        """Return Python lines from the variable `output_name` and `size` to the prediction."""

    def attach_map(self, prediction: Any, path: str) -> Prediction:
        """Return `prediction` with the `path` of its map, if it has a column for that."""
        return prediction

    def encode_targets(self, targets: Sequence[Target]) -> np.ndarray:
        return np.zeros(len(targets))

    def decode_outputs(self, outputs: np.ndarray) -> np.ndarray:
        return outputs[:, 0].astype(float)

    def compute_errors(self, outputs: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return outputs[:, 0].astype(float)

    def compute_distances(self, labels: np.ndarray, others: np.ndarray) -> np.ndarray:
        return np.abs(labels - others)

    def find_changes(self, predicted: np.ndarray, others: np.ndarray) -> np.ndarray:
        return self.compute_distances(predicted, others) > _MIN_ERROR_CHANGE

    def compute_drift(self, outputs: np.ndarray, others: np.ndarray) -> np.ndarray:
        """The mean over the 1% of the cells that differ most, since most cells are background."""
        gaps = np.sort(np.abs(outputs - others).max(-1).reshape(len(outputs), -1))
        return gaps[:, -max(1, gaps.shape[1] // 100) :].mean(1)

    def compare_predictions(self, outputs: np.ndarray, others: np.ndarray) -> np.ndarray:
        return self.compute_drift(outputs, others) <= 0.1

    def count_predictions(self, outputs: np.ndarray) -> dict[str, int]:
        return {}

    def get_scored_columns(self) -> list[str]:
        return ["predicted", "loss"]

    def format_scored_prediction(self, output: np.ndarray, label: np.ndarray) -> list[object]:
        return [self.format_output(output), round(float(output[0]), 6)]

    def format_details(self, metrics: Metrics) -> Table:
        return self.diagnostics.format_table(metrics)

    def select_outputs(
        self, outputs: np.ndarray, names: Mapping[str, str]
    ) -> tuple[Self, np.ndarray]:
        if not list(names) == list(self.classes) == list(names.values()):
            raise FinetuneError(f"runs with task={self.name} must have the same classes.")
        return self, outputs

    @property
    def explainer(self) -> NoReturn:
        raise FinetuneError(
            f"explain does not support task={self.name}, whose prediction is a map already.\n"
            "Draw it with the predict command and maps=DIR."
        )


@dataclass(frozen=True)
class DecoderTask(DenseTask):
    """A dense task whose head is a convolutional decoder."""

    head = DecoderHead  # type: ignore[assignment]
    stride: ClassVar[int]

    @abstractmethod
    def choose_schedule(self, targets: Sequence[Target]) -> Schedule:
        """Return the amount of training that the training targets need."""

    @abstractmethod
    def get_initial_biases(self) -> list[np.ndarray]:
        """Return the logits of an untrained decoder, for each group of channels with one loss."""

    @abstractmethod
    def encode_grid(self, target: Any, view: DenseView, grid: Shape) -> np.ndarray:
        """Return what `create_loss` compares with the logits of one view: (*grid, channels)."""

    @abstractmethod
    def create_prediction(
        self, path: str, output: np.ndarray | str, top_k: int = 1, size: Size = (1, 1)
    ) -> Prediction:
        """Return the prediction in the pixels of an upright image of `size`."""

    def predict_image(self, path: str, output: np.ndarray, size: Size, top_k: int) -> Prediction:
        return self.create_prediction(path, output, top_k, size)

    def serialize_target(self, target: Target) -> str:
        return f"{target}\n{hash_regions(target)}"

    def parse_target(self, label: str) -> StoredRegions:
        text, _, digest = label.rpartition("\n")
        return StoredRegions(text, digest)

    def calibrate(
        self, scores: np.ndarray, labels: np.ndarray, balanced: bool, groups: Groups = None
    ) -> Calibration:
        return Calibration(self, 1.0, 0.0)


def list_training_targets(index: Index) -> list[Any]:
    return [sample.target for sample in index.samples if sample.split in (None, "train")]
