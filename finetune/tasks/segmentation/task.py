"""Semantic segmentation. The output is each class's probability on a grid of stride 4.

A summary is an image's error, and for each class its correct, predicted and labeled pixels.
"""

import base64
import inspect
import io
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, cast

import numpy as np
from PIL import Image

from finetune._internal.drawing import get_class_color, join_images
from finetune._internal.layer_spec import LayerSpec
from finetune.data.images.geometry import Shape
from finetune.data.index import MASKS, Index
from finetune.data.splits import find_rarest_names
from finetune.data.targets import IGNORE_INDEX, LABEL_SEPARATOR, Mask, Target
from finetune.data.views import DenseView
from finetune.errors import FinetuneError, format_list
from finetune.tasks.dense import (
    DecoderTask,
    Resolution,
    Schedule,
    Size,
    list_training_targets,
)
from finetune.tasks.metrics import Metrics, compute_class_metrics
from finetune.tasks.segmentation.diagnostics import SegmentationDiagnostics

_WEIGHT_POWER = -0.25  # of a class's fraction of the pixels
_PREFERRED_RANGE = (20, 26)
# In cells, the thickness that the thinnest class should have, and the least at which it is learned.
_PREFERRED_THICKNESS, _MIN_THICKNESS = 0.6, 0.3
_OPACITY = 0.55


class SegmentationPrediction(NamedTuple):
    """`mask` is a palette image of class indices, or the path to which `maps=` has written it."""

    path: str
    mask: Any
    fractions: dict[str, float] | None  # of the image, by class
    error: str | None = None
    unfamiliar: bool | None = None

    def to_row(self) -> list[object]:
        return [self.mask if isinstance(self.mask, str) else None, *(self.fractions or {}).values()]


def decode_mask(probabilities: np.ndarray, size: Size) -> np.ndarray:
    """Return the likeliest output at each pixel of an image of `size`, which is (width, height)."""
    mask, highest = np.zeros(size[::-1], np.uint8), np.zeros(size[::-1], np.float32)
    for index in np.unique(probabilities.argmax(-1)):
        plane = Image.fromarray(np.ascontiguousarray(probabilities[..., index]))
        values = np.asarray(plane.resize(size, Image.Resampling.BILINEAR))
        np.copyto(mask, np.uint8(index), where=values > highest)
        np.maximum(highest, values, out=highest)
    return mask


@dataclass(frozen=True)
class Segmentation(DecoderTask):
    indices: tuple[int, ...]  # of each class in the masks
    colors: tuple[int, ...]  # 0xRRGGBB
    frequencies: tuple[float, ...]  # each class's fraction of the training pixels

    name = "segmentation"
    annotation = MASKS
    metric_names = ("mean_iou", "pixel_accuracy")
    columns = ("mask",)
    stride = 4

    @classmethod
    def from_index(cls, index: Index) -> tuple[Self, Index]:
        masks: list[Mask] = list_training_targets(index)
        areas: Counter[int] = Counter()
        for mask in masks:
            areas.update({i: area / np.prod(mask.shape) for i, area in mask.areas.items()})
        legend = masks[0].legend if masks else {}
        if len(areas) < 2:
            raise FinetuneError(
                f"the training masks in {index.origin} have only the class "
                f"{format_list(legend[i].name for i in areas) or '(none)'}.\n"
                "Segmentation needs two, the background included. The value 255 is ignored."
            )
        for sample in index.samples:
            if unseen := cast(Mask, sample.target).areas.keys() - areas.keys():
                raise FinetuneError(
                    f'the mask of {sample.name} has the class "{legend[min(unseen)].name}", which '
                    "the training masks lack.\nAdd training images of it, or remove those images."
                )
        names, colors = zip(*legend.values(), strict=True)
        defaults = (
            0 if name in ("background", "0") else int.from_bytes(get_class_color(i))
            for i, name in zip(legend, names, strict=True)
        )
        colors = tuple(d if c is None else c for c, d in zip(colors, defaults, strict=True))
        frequencies = tuple(round(float(areas[i] / areas.total()), 8) for i in legend)
        return cls(names, tuple(legend), colors, frequencies), index

    def describe(self) -> str:
        return f"masks of {len(self.classes)} classes ({format_list(self.classes)})"

    def parse_targets(self, index: Index) -> Index:
        for sample in index.samples:
            mask = cast(Mask, sample.target)
            if unknown := [i for i in mask.areas if self._find_output(mask, i) is None]:
                raise FinetuneError(
                    f'the mask of {sample.name} has the class "{mask.legend[unknown[0]].name}", '
                    f"which the model does not know.\nIt knows {format_list(self.classes, 20)}."
                )
        return index

    def _find_output(self, mask: Mask, index: int) -> int | None:
        """Match by name or else, if either side has no names of its own, by index."""
        name = mask.legend[index].name
        if name in self.classes:
            return self.classes.index(name)
        if name == "foreground" and len(self.classes) > 2:  # masks of only 0 and the ignored 255
            return IGNORE_INDEX
        output = self.indices.index(index) if index in self.indices else None
        names = () if output is None else (name, self.classes[output])
        return output if {str(index), "background", "foreground"} & {*names} else None

    def _read_outputs(self, mask: Mask) -> np.ndarray:
        """Return the mask with the index of each pixel's output."""
        table = np.full(256, IGNORE_INDEX, np.uint8)
        table[[*mask.areas]] = np.array([self._find_output(mask, index) for index in mask.areas])
        return table[mask.read()]

    def get_strata(self, targets: Sequence[Target]) -> list[str]:
        return find_rarest_names([str(target).split(LABEL_SEPARATOR) for target in targets])

    def count_targets(self, targets: Sequence[Target]) -> dict[str, int]:
        masks = cast(Sequence[Mask], targets)
        counts = Counter(mask.legend[index].name for mask in masks for index in mask.areas)
        return {name: counts[name] for name in self.classes}

    def choose_resolution(self, targets: Sequence[Target]) -> Resolution:
        """A region's thickness is 4 * area / perimeter: the side of a square."""
        thicknesses: dict[int, list[float]] = {}
        for mask in cast(Sequence[Mask], targets):
            for index, perimeter in mask.perimeters.items():
                relative = 4 * mask.areas[index] / max(perimeter, 1) / np.prod(mask.shape) ** 0.5
                thicknesses.setdefault(index, []).append(relative)
        thinnest = min(float(np.median(values)) for values in thicknesses.values())
        preferred = np.clip(_PREFERRED_THICKNESS / thinnest, *_PREFERRED_RANGE)
        return Resolution(float(preferred), _MIN_THICKNESS / thinnest)

    def _compute_class_weights(self) -> np.ndarray:
        """Their mean over the pixels is 1."""
        weights = np.clip(self.frequencies, 1e-5, None) ** _WEIGHT_POWER
        return (weights / (weights @ self.frequencies)).astype(np.float32)

    def choose_schedule(self, targets: Sequence[Target]) -> Schedule:
        return Schedule(8)

    def get_initial_biases(self) -> list[np.ndarray]:
        return [np.log(self._compute_class_weights() * self.frequencies + 1e-6).astype(np.float32)]

    def encode_grid(self, target: Mask, view: DenseView, grid: Shape) -> np.ndarray:
        return view.transform_mask(self._read_outputs(target), grid, IGNORE_INDEX)[..., None]

    def create_loss(self, label_smoothing: float) -> Any:
        """Weighted cross-entropy plus the soft Jaccard loss of the classes in the batch."""
        import tensorflow as tf

        count, class_weights = len(self.classes), self._compute_class_weights()

        def compute_loss(grids: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
            labels = tf.one_hot(tf.cast(tf.reshape(grids, [-1]), tf.int32), count)  # 0 if ignored
            logs = tf.nn.log_softmax(tf.reshape(logits, (-1, count)))
            areas = tf.reduce_sum(labels, 0)
            losses = -tf.reduce_sum(labels * logs, 0) * class_weights
            cross_entropy = tf.reduce_sum(losses) / (tf.reduce_sum(areas * class_weights) + 1)
            probabilities = tf.exp(logs) * tf.reduce_sum(labels, 1, keepdims=True)
            overlaps = tf.reduce_sum(labels * probabilities, 0)
            ious = overlaps / (areas + tf.reduce_sum(probabilities, 0) - overlaps + 1)
            return cross_entropy + 1 - tf.reduce_sum(ious) / (tf.reduce_sum(tf.sign(areas)) + 1e-6)

        return compute_loss

    def apply_activation(self, logits: np.ndarray) -> np.ndarray:
        exponentials = np.exp(logits - logits.max(-1, keepdims=True))
        return exponentials / exponentials.sum(-1, keepdims=True)

    def describe_activation(self) -> list[LayerSpec]:
        return [LayerSpec("Softmax", {"name": self.output_name})]

    def describe_postprocessing(self) -> list[str]:
        mask = f"mask = np.uint8({list(self.indices)})[decode_mask(probabilities, size)]"
        return ["Size = tuple", inspect.getsource(decode_mask), mask]

    def summarize_output(self, output: np.ndarray, target: Target) -> np.ndarray:
        labels, count = self._read_outputs(cast(Mask, target)), len(self.classes)
        is_labeled = labels != IGNORE_INDEX
        predicted, labels = (
            decode_mask(output, (labels.shape[1], len(labels)))[is_labeled],
            labels[is_labeled],
        )
        counts = [
            np.bincount(x, minlength=count)
            for x in (labels[labels == predicted], predicted, labels)
        ]
        unions = counts[1] + counts[2] - counts[0]
        error = 1 - (counts[0] / unions.clip(1))[unions > 0].mean() if unions.any() else 0
        return np.r_[error, *counts].astype(np.float32)

    def compute_metrics(self, outputs: np.ndarray, labels: np.ndarray) -> Metrics:
        """A class's IoU pools the pixels of all images. The mean omits the classes without any."""
        counts = outputs[:, 1:].reshape(len(outputs), 3, -1)
        correct, predicted, labeled = counts.sum(0, float)
        ious = correct / (predicted + labeled - correct).clip(1)
        rows = compute_class_metrics(self.classes, correct, predicted, labeled).items()
        extras = zip(ious.tolist(), np.count_nonzero(counts[:, 2], 0).tolist(), strict=True)
        return {
            "mean_iou": float(ious[labeled > 0].sum() / max(1, np.count_nonzero(labeled))),
            "per_class": {
                name: {"iou": iou, **row, "photos": image_count}
                for (name, row), (iou, image_count) in zip(rows, extras, strict=True)
            },
            "pixel_accuracy": float(correct.sum() / max(1, labeled.sum())),
            "loss": float(outputs[:, 0].mean()),
            "photos": len(outputs),
        }

    def format_output(self, summary: np.ndarray) -> str:
        predicted = summary[1:].reshape(3, -1)[1]
        return LABEL_SEPARATOR.join(self.classes[index] for index in np.flatnonzero(predicted))

    def get_columns(self, top_k: int = 1) -> list[str]:
        """A class that is named like another column has a suffix."""
        reserved = ("path", "mask", "error", "unfamiliar", "frame", "seconds")
        names = (f"{name}_fraction" if name in reserved else name for name in self.classes)
        return [*super().get_columns(top_k), *names]

    def create_prediction(
        self, path: str, output: np.ndarray | str, top_k: int = 1, size: Size = (1, 1)
    ) -> SegmentationPrediction:
        if isinstance(output, str):
            return SegmentationPrediction(path, None, None, output)
        mask = self._create_mask_image(decode_mask(output, size))
        counts = np.take(mask.histogram(), self.indices) / (size[0] * size[1])
        return SegmentationPrediction(
            path, mask, dict(zip(self.classes, counts.round(6).tolist(), strict=True))
        )

    def _create_mask_image(self, outputs: np.ndarray) -> Image.Image:
        indices, palette = np.full(256, IGNORE_INDEX, np.uint8), np.zeros((256, 3), np.uint8)
        indices[: len(self.indices)] = self.indices
        palette[[*self.indices]] = [[*color.to_bytes(3)] for color in self.colors]
        image = Image.fromarray(indices[outputs])
        image.putpalette(palette.tobytes())
        return image

    def to_record(self, prediction: Any) -> dict[str, Any]:
        """A mask that has no file is a data URL."""
        if isinstance(mask := prediction.mask, Image.Image):
            mask.save(file := io.BytesIO(), "png", compress_level=3)
            mask = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
        return prediction._replace(mask=mask)._asdict()

    def draw_map(self, prediction: Any, load_image: Callable[[], Image.Image]) -> Image.Image:
        return prediction.mask

    def attach_map(self, prediction: Any, path: str) -> SegmentationPrediction:
        return prediction._replace(mask=path)

    def draw_target(self, image: Image.Image, target: Target) -> Image.Image:
        labels = self._read_outputs(cast(Mask, target))
        return self._blend_mask(image, DenseView().transform_mask(labels, image.size[::-1], 0))

    def draw_overlay(self, image: Image.Image, target: Target, output: np.ndarray) -> Image.Image:
        predicted = self._blend_mask(image, decode_mask(output, image.size))
        return join_images([self.draw_target(image, target), predicted])

    def _blend_mask(self, image: Image.Image, outputs: np.ndarray) -> Image.Image:
        """A black class, which is the background, leaves the image as it is."""
        colors = self._create_mask_image(outputs).convert("RGB")
        opacity = np.asarray(colors).any(-1) * np.uint8(255 * _OPACITY)
        return Image.composite(colors, image, Image.fromarray(opacity))

    @property
    def diagnostics(self) -> SegmentationDiagnostics:
        return SegmentationDiagnostics(self)
