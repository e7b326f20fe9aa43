"""The Plan, which records every resolved choice, and the dataset summary that it depends on."""

import math
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from finetune.backbones.hub import Checkpoint
from finetune.backbones.pyramid import Pyramid
from finetune.config.schema import AugmentConfig, ModelConfig, Stage
from finetune.data.images.decode import Decoder
from finetune.data.images.errors import UnreadableImageError
from finetune.data.images.geometry import Geometry
from finetune.data.index import Index, Sample, get_targets
from finetune.data.splits import SplitRule
from finetune.errors import FinetuneError
from finetune.tasks import Task
from finetune.tasks.dense import DecoderTask, DenseTask, Schedule

_MAX_TINY_SIDE = 128
# The weights whose features tolerate int8, and their speed in it on AVX2, relative to `model.cost`.
# It shifts the features of ResNet and Inception so far that their float32 model loses accuracy.
_INT8_SPEEDUPS = {
    "timm/convnext_tiny.fb_in22k_ft_in1k": 1.5,
    "facebook/dinov2-small": 1.55,
}


@dataclass(frozen=True)
class DataSummary:
    """The dataset statistics that are known before the images are decoded."""

    task: str
    class_count: int
    train_count: int  # labeled images outside any predefined validation or test split
    val_count: int = 0
    test_count: int = 0
    unlabeled_count: int = 0
    file_bytes: float = 30e3  # mean size of an image file
    is_demo: bool = False
    task_reason: str = ""
    # Those of the run in model.weights, if its head shares outputs with this dataset.
    prior_backbones: tuple[BackbonePlan, ...] = ()
    tiny_side: int | None = None  # the longest side of a sample of images, if all are tiny
    # Only for a dense task:
    frame_size: tuple[float, float] = (0, 0)  # the typical width and height of an image
    resolution: tuple[float, float] = (0, 0)  # the task's `Resolution`
    schedule: Schedule | None = None  # of a decoder
    has_sides: bool = False  # whether a class is named after the left or the right

    @classmethod
    def from_index(cls, index: Index, task: Task, is_demo: bool, task_reason: str) -> DataSummary:
        splits = [
            None if sample.target is None else sample.split or "train" for sample in index.samples
        ]
        train, val, test, unlabeled = map(splits.count, ("train", "val", "test", None))
        file_sizes, sampled = [], index.samples[:: len(index.samples) // 50 + 1]
        for sample in sampled:
            with suppress(OSError, TypeError, ValueError):
                file_sizes.append(os.path.getsize(sample.source))  # type: ignore[arg-type]  # noqa: PTH202
        file_bytes = sum(file_sizes) / len(file_sizes) if file_sizes else cls.file_bytes
        counts = len(task.classes), train, val, test, unlabeled
        summary = cls(task.name, *counts, file_bytes, is_demo, task_reason)
        if not isinstance(task, DenseTask):
            return replace(summary, tiny_side=_find_tiny_side(sampled))
        training = [sample for sample in index.samples if sample.split in (None, "train")]
        sizes = [*_read_sizes(training[:: len(training) // 50 + 1])] or [(_MAX_TINY_SIDE,) * 2]
        (width, height), targets = np.exp(np.log(sizes).mean(0)).tolist(), get_targets(training)
        return replace(
            summary,
            frame_size=(width, height),
            resolution=task.choose_resolution(targets),
            schedule=task.choose_schedule(targets) if isinstance(task, DecoderTask) else None,
            has_sides=any(re.search("left|right", name, re.I) for name in task.classes),
        )

    @property
    def image_count(self) -> int:
        return self.train_count + self.val_count + self.test_count + self.unlabeled_count

    def check_split_fractions(self, val: float | None, test: float | None) -> None:
        """Reject the fraction of a split that is predefined."""
        for name, value, count in (("val", val, self.val_count), ("test", test, self.test_count)):
            if value is not None and count:
                raise FinetuneError(
                    f"data.{name}_fraction has no effect: the data has a {name} split."
                )


def _find_tiny_side(samples: Sequence[Sample]) -> int | None:
    """Return the longest side of `samples`, or None at the first image that is not tiny."""
    sides = []
    for size in _read_sizes(samples):
        sides.append(max(size))
        if sides[-1] > _MAX_TINY_SIDE:
            return None
    return max(sides, default=None)


def _read_sizes(samples: Sequence[Sample]) -> Iterator[tuple[int, int]]:
    decoder = Decoder(Geometry(_MAX_TINY_SIDE), page=0)
    for sample in samples:
        with suppress(UnreadableImageError):  # the decoding step reports it
            yield decoder.read_frame(sample.source).size


@dataclass(frozen=True)
class BackbonePlan:
    """A backbone from `checkpoint`, from a previous `run`, or else from a custom Keras model."""

    model: ModelConfig  # name and hyperparameters; `pretrained` describes the weights in use
    checkpoint: Checkpoint | None = None
    run: str | None = None
    size: int = 0
    precision: str = "float32"
    runtime: str = "tensorflow"  # of the feature extractor; absent from older plan.json files
    branch_index: int = 0  # among the backbones of `run`
    pyramid: Pyramid | None = None  # of a dense task; `size` is its height

    def describe(self) -> str:
        return f"{self.model.name} at {self.describe_size()}"

    def describe_size(self) -> str:
        if not self.pyramid:
            return str(self.size)
        (height, width), tile_count = self.pyramid.shape, math.prod(self.pyramid.tiles)
        return f"{width}x{height}" + f" in {tile_count} tiles" * (tile_count > 1)

    @property
    def int8_speedup(self) -> float | None:
        """None unless these weights are known to tolerate int8."""
        return _INT8_SPEEDUPS.get(self.checkpoint.weights.source) if self.checkpoint else None

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> BackbonePlan:
        checkpoint = saved["checkpoint"] and Checkpoint.from_json(saved["checkpoint"])
        if pyramid := saved.get("pyramid"):
            pyramid = Pyramid(*(tuple(x) if isinstance(x, list) else x for x in pyramid))  # type: ignore[arg-type]
        model = ModelConfig.from_json(saved["model"])
        return replace(cls(**saved), model=model, checkpoint=checkpoint, pyramid=pyramid)


@dataclass(frozen=True)
class Upgrade:
    """A costlier backbone, which a run adds only if it expects a gain from it."""

    backbone: BackbonePlan
    max_error_reduction: float  # the largest fraction of the errors that it is expected to remove
    expected_seconds: float = 0  # of the whole run with it
    condition: str = "cross-validation shows a gain"

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Upgrade:
        return replace(cls(**saved), backbone=BackbonePlan.from_json(saved["backbone"]))


@dataclass(frozen=True)
class Plan:
    """Every resolved choice of a run. The field names are the keys of plan.json."""

    task: str
    backbones: tuple[BackbonePlan, ...]  # Fine-tuning trains only the first.
    geometry: Geometry
    split: SplitRule
    recipe: str
    pretrained: bool
    stages: tuple[Stage, ...]
    view_size: int  # input size of the augmented images used for fine-tuning
    augment: AugmentConfig
    balanced: bool
    l2: float | None
    must_win: bool  # The fine-tuned model is kept only if it beats the linear probe.
    seed: int
    devices: int
    frozen_batch: int  # batch size for feature extraction
    python_objects: tuple[str, ...]  # the Keras objects that resuming needs from the caller
    expected_seconds: float
    seconds_for_fitting: float | None  # fine-tuning deadline from the run's start, if limited
    reasons: dict[str, str]
    decoder_version: int = Decoder.version
    has_prior: bool = False  # whether the head of the backbones' `run` is the new head's prior
    converts_arrays: bool = True  # Older runs scaled float arrays by their measured range.
    upgrades: tuple[Upgrade, ...] = ()  # in order; a run rewrites its plan once it has tested them
    grid: tuple[int, ...] = ()  # of a dense task: the rows and columns of the coarsest feature map
    caches_prefix: bool = False  # the frozen blocks' outputs for unaugmented images
    tail_precision: str = "float32"  # in which a dense task fine-tunes a backbone's last blocks

    @property
    def candidates(self) -> tuple[BackbonePlan, ...]:
        """Every backbone that the run may use."""
        return *self.backbones, *(upgrade.backbone for upgrade in self.upgrades)

    @property
    def is_fine_tuned(self) -> bool:
        return not all(stage.solve for stage in self.stages)

    @property
    def needs_tensorflow(self) -> bool:
        """False if only the first conversion of a backbone on this machine loads it."""
        return not all(map(self.is_converted, range(len(self.candidates))))

    def is_converted(self, index: int) -> bool:
        """Return whether the backbone `index` stays frozen, and runs from cached ONNX files."""
        backbone, is_frozen = self.candidates[index], index > 0 or not self.is_fine_tuned
        return backbone.runtime == "onnx" and is_frozen and backbone.checkpoint is not None

    def replace_int8(self) -> Plan:
        """Return the plan with float32 in place of int8."""
        backbones = (
            replace(b, precision="float32") if b.precision == "int8" else b for b in self.backbones
        )
        reasons = self.reasons | {"precision": "int8 is too imprecise for these images"}
        return replace(self, backbones=tuple(backbones), reasons=reasons)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Plan:
        nested: dict[str, Any] = {
            "backbones": tuple(map(BackbonePlan.from_json, saved["backbones"])),
            "geometry": Geometry(**saved["geometry"]),
            "decoder_version": saved.get("decoder_version", 1),
            "converts_arrays": saved.get("converts_arrays", False),
            "split": SplitRule(**{key: saved["split"][key] for key in vars(SplitRule())}),
            "stages": tuple(Stage(**stage) for stage in saved["stages"]),
            "augment": AugmentConfig(**saved["augment"]),
            "grid": tuple(saved.get("grid", ())),
            "python_objects": tuple(saved["python_objects"]),
            "upgrades": tuple(map(Upgrade.from_json, saved.get("upgrades", ()))),
        }
        return cls(**saved | nested)

    def describe(self) -> str:
        """Return the plan as text: one line for each choice, with its reason."""
        backbones = self.backbones
        rows = [  # label, value, key in `reasons`
            ("task", self.task, "task"),
            ("backbones", ", ".join(backbone.model.name for backbone in backbones), "backbones"),
            ("image size", ", ".join(backbone.describe_size() for backbone in backbones), "pixels"),
            ("resize", self.geometry.fit, "fit"),
            ("precision", ", ".join(backbone.precision for backbone in backbones), "precision"),
            ("recipe", self.recipe, "recipe"),
            ("validation", self.split.describe(), "validation"),
        ]
        lines = [f"  {label:10} {value}: {self.reasons[key]}" for label, value, key in rows]
        for upgrade in self.upgrades:
            duration = format_duration(upgrade.expected_seconds)
            lines.append(
                f"  {'upgrade':10} {upgrade.backbone.describe()}: if {upgrade.condition}; "
                f"then about {duration} in all"
            )
        devices = f" on {self.devices} devices" if self.devices > 1 else ""
        title = (
            f"Plan, about {format_duration(self.expected_seconds)}{devices} with nothing cached:"
        )
        return "\n".join([title, *lines])


def tolerates_int8(task: Task | type[Task]) -> bool:
    """Return whether its predictions may use int8, which keeps labels exact but no other output."""
    return task.metric_names[0] == "accuracy"


def format_duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} seconds"
    return f"{seconds / 60:.1f} minutes" if seconds < 6000 else f"{seconds / 3600:.1f} hours"
