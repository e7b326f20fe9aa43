"""Every setting, its type and its allowed values. docs/configuration.md describes them."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field, fields, is_dataclass, replace
from typing import Any

OPTIMIZERS = ("adam", "sgd", "rmsprop", "adagrad", "adamax", "lamb", "lion", "nadam", "muon")
SCHEDULES = ("cosine", "plateau", "constant")
BATCHNORM_MODES = ("frozen", "affine", "train")


def _constrain(is_valid: Callable[[Any], bool], description: str) -> dict[str, Any]:
    """Return the field metadata that `validate_config` enforces. None is always valid."""
    return {"is_valid": is_valid, "description": description}


def _require_choice(default: Any, *choices: str) -> Any:
    metadata = _constrain(lambda value: value in choices, f"one of {', '.join(choices)}")
    return field(default=default, metadata=metadata)


def _require_range(default: Any, low: float, high: float) -> Any:
    metadata = _constrain(lambda value: low <= value <= high, f"from {low:g} to {high:g}")
    return field(default=default, metadata=metadata)


def _require_min(default: Any, low: float) -> Any:
    metadata = _constrain(lambda value: low <= value < math.inf, f"{low:g} or more")
    return field(default=default, metadata=metadata)


def _define_path() -> Any:
    """Define a verbatim setting that is saved as an absolute path."""
    return field(default=None, metadata={"verbatim": True, "path": True})


def _define_verbatim() -> Any:
    """Define a string setting that bypasses Hydra's override grammar."""
    return field(default=None, metadata={"verbatim": True})


_CHANNELS = _constrain(
    lambda value: len(value) in (1, 3) and min(value) >= 0, "1 or 3 channel numbers"
)
_WINDOW = _constrain(
    lambda value: len(value) == 2 and all(map(math.isfinite, value)) and value[1] > 0,
    "[center,width] with a positive width",
)
_STAGE_NAME = _constrain(lambda value: bool(re.fullmatch(r"[\w-]+", value)), "one word")


@dataclass
class Weights:
    """A set of pretrained weights and the preprocessing that they were trained with."""

    source: str = ""
    revision: str | None = None
    licence: str = "unknown"
    size: int = _require_range(224, 8, 2048)
    crop: float = _require_range(0.875, 0.1, 1)
    interpolation: str = _require_choice("bicubic", "bilinear", "bicubic")
    mean: list[float] = field(default_factory=lambda: [0.485, 0.456, 0.406])
    std: list[float] = field(default_factory=lambda: [0.229, 0.224, 0.225])
    bgr: bool = False
    fit: str = _require_choice("crop", "crop", "pad", "squash")


@dataclass
class ModelConfig:
    name: str = "auto"
    pretrained: Weights = field(default_factory=Weights)
    weights: str | None = _define_verbatim()
    revision: str | None = _define_verbatim()
    path: str | None = _define_path()
    application: str | None = None
    mean: list[float] | None = None
    std: list[float] | None = None
    size: int | None = _require_range(None, 8, 2048)
    train_size: int | None = None  # default input size, if less than the pretrained size
    solve_size: int | None = None  # input size for a linear probe without fine-tuning
    demo_size: int | None = None  # input size for the demo dataset
    min_size: int = 32
    view_scale: float = _require_range(1.0, 0.25, 1)  # size of augmented views / input size
    tail: str | None = None  # the block that freeze=tail refers to
    effort: float = _require_range(1.0, 0.01, 100)  # scales a recipe's epochs, views and min_steps
    lr_scale: float = _require_range(1.0, 1e-4, 1e4)  # of the backbone's learning rate
    head_lr_scale: float = _require_range(1.0, 1e-4, 1e4)  # of a linear head's
    cost: float | None = _require_min(None, 0)  # effective billions of multiply-adds at 224 pixels
    gain_in_16_bits: float | None = _require_min(None, 1)  # half-precision speedup; None if unsafe

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> ModelConfig:
        return replace(cls(**saved), pretrained=Weights(**saved.get("pretrained", {})))


@dataclass
class DataConfig:
    path: str | None = _define_path()
    name: str | None = _define_verbatim()
    data_dir: str | None = _define_path()
    layout: str | None = _require_choice(
        None, "classes", "subfolders", "parts", "pooled", "names", "table", "shards"
    )
    exclude: str | None = _define_verbatim()
    label_pattern: str | None = _define_verbatim()
    corrections: str | None = _define_path()
    images: str | None = _define_path()
    image_column: str | None = _define_verbatim()
    label_column: str | None = _define_verbatim()
    split_column: str | None = _define_verbatim()
    image_key: str | None = _define_verbatim()
    label_key: str | None = _define_verbatim()
    classes: list[str] | None = None
    val_fraction: float | None = _require_range(None, 0.001, 0.9)
    test_fraction: float | None = _require_range(None, 0, 0.9)
    group: str | None = _define_verbatim()
    fold: int | None = _require_min(None, 0)
    folds: int = _require_range(5, 2, 100)
    fit: str | None = _require_choice(None, "crop", "pad", "squash")
    page: int | None = _require_min(None, 0)
    channels: list[int] | None = field(default=None, metadata=_CHANNELS)
    window: list[float] | None = field(default=None, metadata=_WINDOW)
    class_weights: str = _require_choice("none", "none", "balanced")


@dataclass
class AugmentConfig:
    crop: str = _require_choice("resized", "resized", "shift", "centre")
    min_area: float = _require_range(0.2, 0.01, 1)
    hflip: bool = True
    vflip: bool = False
    turns: bool = False
    brightness: float = _require_range(0.1, 0, 1)
    contrast: float = _require_range(0.1, 0, 1)
    saturation: float = _require_range(0.0, 0, 1)
    mixup: float = _require_min(0.0, 0)
    cutmix: float = _require_min(0.0, 0)
    detect_flips: bool = field(default=True, compare=False)

    @property
    def requires_fine_tuning(self) -> bool:
        """Whether augmentation was requested. The linear probe sees only unaugmented images."""
        return self not in (AugmentConfig(), NO_AUGMENTATION, AugmentConfig(hflip=False))


NO_AUGMENTATION = AugmentConfig("centre", hflip=False, brightness=0, contrast=0)


@dataclass
class TrainConfig:
    """Overrides for the recipe's last fine-tuning stage. None keeps the recipe's value."""

    freeze: str | None = None
    views: int | None = _require_range(None, 0, 1000)
    epochs: int | None = _require_range(None, 1, 100_000)
    batch_size: int | None = _require_range(None, 1, 1_000_000)
    accumulate: int | None = _require_min(None, 1)
    optimizer: str | None = _require_choice(None, *OPTIMIZERS)
    lr: float | None = _require_range(None, 1e-12, 1e6)
    head_lr_scale: float | None = _require_min(None, 0)
    weight_decay: float | None = _require_min(None, 0)
    schedule: str | None = _require_choice(None, *SCHEDULES)
    warmup: float | None = _require_range(None, 0, 1)
    plateau_patience: int | None = _require_min(None, 1)
    patience: int | None = _require_min(None, 1)
    label_smoothing: float | None = _require_range(None, 0, 0.9)
    batchnorm: str | None = _require_choice(None, *BATCHNORM_MODES)

    def get_explicit_values(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if value is not None}


@dataclass
class Stage:
    """One step of a recipe: a linear probe if `solve` is set, or else fine-tuning with `fit`."""

    name: str = field(default="", metadata=_STAGE_NAME)
    solve: bool = False
    freeze: str = "0"
    views: int = _require_range(0, 0, 1000)
    epochs: int = _require_min(1, 1)
    min_steps: int = _require_min(0, 0)
    batch_size: int = _require_min(32, 1)
    accumulate: int = _require_min(1, 1)
    optimizer: str = _require_choice("adam", *OPTIMIZERS)
    lr: float = _require_range(1e-4, 1e-12, 1e6)
    head_lr_scale: float = _require_min(10.0, 0)
    weight_decay: float = _require_min(0.0, 0)
    schedule: str = _require_choice("cosine", *SCHEDULES)
    warmup: float = _require_range(0.15, 0, 1)
    plateau_patience: int = _require_min(2, 1)
    patience: int | None = _require_min(None, 1)
    label_smoothing: float = _require_range(0.1, 0, 0.9)
    batchnorm: str = _require_choice("frozen", *BATCHNORM_MODES)


@dataclass
class Recipe:
    name: str = "auto"
    pretrained: bool = True
    stages: list[Stage] = field(default_factory=list)

    @property
    def is_probe_only(self) -> bool:
        return bool(self.stages) and all(stage.solve for stage in self.stages)


@dataclass
class ProbeConfig:
    l2: float | None = _require_range(None, 1e-8, 1e4)


@dataclass
class CacheConfig:
    dir: str | None = _define_path()
    max_gb: float | None = _require_min(None, 0)


@dataclass
class ProfileConfig:
    enabled: bool = False
    steps: int = _require_range(12, 3, 1000)


@dataclass
class Config:
    model: ModelConfig = field(default_factory=ModelConfig)
    data: DataConfig = field(default_factory=DataConfig)
    augment: AugmentConfig = field(default_factory=AugmentConfig)
    recipe: Recipe = field(default_factory=Recipe)
    train: TrainConfig = field(default_factory=TrainConfig)
    probe: ProbeConfig = field(default_factory=ProbeConfig)
    cache: CacheConfig = field(default_factory=CacheConfig)
    profile: ProfileConfig = field(default_factory=ProfileConfig)
    task: str = "auto"  # or a key of finetune.tasks.TASKS, which planning validates
    preset: str | None = _require_choice(None, "quick", "good", "best")
    time_limit: float | None = _require_range(None, 1, 1e8)
    seed: int = _require_range(0, 0, 2**31 - 1)
    precision: str = _require_choice("auto", "auto", "float32", "bfloat16", "float16", "int8")
    devices: int | None = _require_min(None, 1)
    tracker: str | None = _require_choice(None, "mlflow")
    # The arguments of the commands that follow training.
    run: str | None = _define_verbatim()
    images: str | None = _define_path()
    output: str | None = _define_path()
    export: str | None = _define_path()
    format: str | None = _require_choice(None, "savedmodel", "litert", "onnx", "csv", "jsonl")
    top_k: int = _require_min(1, 1)
    layer: str | None = None
    pool: bool = True
    clear: bool = False
    unfamiliar: bool = False
    against: str | None = _define_verbatim()
    label: str | None = _define_verbatim()
    other_than: str | None = _define_verbatim()
    min_recall: float | None = _require_range(None, 0.01, 1)
    min_precision: float | None = _require_range(None, 0.01, 1)
    false_positive_rate: float | None = _require_range(None, 1e-6, 0.5)
    min_confidence: float | None = _require_range(None, 1e-6, 1)
    maps: str | None = _define_path()
    fps: float | None = _require_range(None, 1e-4, 1e4)
    host: str | None = _define_verbatim()
    port: int = _require_range(8000, 0, 65535)


def list_settings(node: Any, prefix: str = "") -> list[tuple[str, Any, Any]]:
    """Return every leaf under a config node as (dotted key, dataclass field, value)."""
    settings = []
    for spec in fields(node):
        key, value = prefix + spec.name, getattr(node, spec.name)
        if is_dataclass(value):
            settings += list_settings(value, f"{key}.")
        elif spec.name == "stages" and value:
            for index, stage in enumerate(value):
                settings += list_settings(stage, f"{key}.{index}.")
        else:
            settings.append((key, spec, value))
    return settings
