"""model.json: the task, the preprocessing and the backbones that a saved model needs."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

from finetune._internal.files import read_json, report_damage
from finetune.config.schema import Weights
from finetune.data.images.decode import Decoder
from finetune.errors import FinetuneError
from finetune.tasks import Task, load_task

FORMAT = 3


@dataclass(frozen=True)
class BackboneMetadata:
    name: str
    weights: Weights
    size: int
    feature_layers: tuple[tuple[str, str], ...]  # the block and the pooling of each
    supports_half_precision: bool
    supports_int8: bool = False
    width: int | None = None  # of a dense task's input, whose height is `size`

    @property
    def shape(self) -> tuple[int, int]:
        return self.size, self.width or self.size

    def to_json(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "weights": asdict(self.weights),
            "size": self.size,
            "width": self.width,
            "taps": self.feature_layers,
            "narrow": self.supports_half_precision,
            "int8": self.supports_int8,
        }

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        weights, layers = Weights(**saved["weights"]), tuple(map(tuple, saved["taps"]))
        precisions = saved["narrow"], saved.get("int8", False)
        return cls(saved["name"], weights, saved["size"], layers, *precisions, saved.get("width"))


@dataclass(frozen=True)
class ModelMetadata:
    task: Task
    backbones: tuple[BackboneMetadata, ...]
    decoder: Decoder
    int8_margin: float | None = None  # as in `Network`; without it, prediction uses no int8

    @property
    def weights(self) -> Weights:
        return self.backbones[0].weights

    def set_min_confidence(self, min_confidence: float | None) -> ModelMetadata:
        """None keeps the calibrated threshold."""
        if min_confidence is None:
            return self
        return replace(self, task=self.task.set_min_confidence(min_confidence))

    def to_json(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            **self.task.to_json(),
            "model": "+".join(backbone.name for backbone in self.backbones),
            "weights": asdict(self.weights),
            "preprocessing": self.decoder.to_json(),
            "backbones": [backbone.to_json() for backbone in self.backbones],
            "int8_margin": self.int8_margin,
        }

    @classmethod
    def read(cls, path: Path) -> ModelMetadata:
        with report_damage(path):
            return cls.from_json(read_json(path), path)

    @classmethod
    def from_json(cls, saved: dict[str, Any], path: Path) -> ModelMetadata:
        if saved["format"] > FORMAT:
            raise FinetuneError(f"{path} was written by a newer finetune. Upgrade to open it.")
        entries = saved["backbones"] if saved["format"] > 1 else [_migrate_backbone(saved)]
        backbones = tuple(map(BackboneMetadata.from_json, entries))
        decoder = Decoder.from_json(saved["preprocessing"])
        return cls(load_task(saved), backbones, decoder, saved.get("int8_margin"))


def _migrate_backbone(saved: dict[str, Any]) -> dict[str, Any]:
    """Format 1 had one backbone, whose final output was the only feature layer."""
    return {
        "name": saved["model"],
        "weights": saved["weights"],
        "size": saved["preprocessing"]["size"],
        "taps": [("", "output")],
        "narrow": saved["model"] not in ("mobilenet", "efficientnet", "keras"),
    }
