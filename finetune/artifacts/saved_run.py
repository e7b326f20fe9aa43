"""A finished run, read from its directory alone: without downloads, caches or training images."""

from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from finetune._internal.files import compute_checksum, read_json, report_damage
from finetune._internal.tensorflow_setup import load_tensorflow
from finetune.artifacts.keras_archive import read_head
from finetune.artifacts.metadata import ModelMetadata
from finetune.artifacts.network import Branch, Network
from finetune.artifacts.run_directory import RunDirectory
from finetune.data.fingerprints import Fingerprints
from finetune.data.images.errors import UnreadableImageError
from finetune.heads.linear import LinearHead
from finetune.heads.ood import OODHead

if TYPE_CHECKING:
    import keras


class SavedRun:
    def __init__(self, directory: RunDirectory) -> None:
        self.directory, self.path = directory, directory.path
        self.metadata = ModelMetadata.read(directory.metadata)
        self.task, self.classes = self.metadata.task, list(self.metadata.task.classes)

    @cached_property
    def metrics(self) -> dict[str, Any]:
        with report_damage(self.directory.metrics):
            metrics = read_json(self.directory.metrics)
            if missing := {"val", "history", "kept"} - metrics.keys():
                raise ValueError(f"it has no {min(missing)}")
        return metrics

    @cached_property
    def identity(self) -> str:
        """A hash of the saved model, by which an export is matched to its run."""
        return compute_checksum(self.directory.model)

    @cached_property
    def model(self) -> keras.Model:
        """The saved Keras model: RGB images of any size, 0-255, to the task's outputs."""
        load_tensorflow()
        from finetune.backbones.custom import load_keras_model

        return load_keras_model(self.directory.model)

    @cached_property
    def ood_head(self) -> OODHead | None:
        return OODHead.load(self.directory.ood_head) if self.directory.ood_head.exists() else None

    @cached_property
    def network(self) -> Network:
        """With a linear head, only reading a backbone's graph loads TensorFlow."""
        branches = [Branch.from_model(lambda: self.model, b) for b in self.metadata.backbones]
        head_type, path = self.task.head, self.directory.model
        head = read_head(path) if head_type is LinearHead else head_type.from_model(self.model)
        return Network(self.task, tuple(branches), head, self.ood_head, self.metadata.int8_margin)

    def read_training_images(self, backbone_only: bool = False) -> Fingerprints:
        """Return the images that trained the model, or only its backbone, in any run so far."""
        if not self.directory.learned.exists():
            return self._read_format_1_training_images(backbone_only)
        with report_damage(self.directory.learned), np.load(self.directory.learned) as saved:
            backbone, head = (
                Fingerprints(frozenset(map(bytes, saved[f"{n}_digests"])), saved[f"{n}_thumbnails"])
                for n in ("backbone", "head")
            )
        return backbone if backbone_only else backbone | head

    def _read_format_1_training_images(self, backbone_only: bool) -> Fingerprints:
        """Format 1 stored no thumbnails, so near-duplicates need the training files to exist."""
        inherited, previous = Fingerprints(), RunDirectory(Path(self.metadata.weights.source))
        if previous.path.is_absolute() and previous.finished and previous.path != self.path:
            inherited = SavedRun(previous).read_training_images(backbone_only=True)
        history, best = self.metrics["history"], self.metrics["kept"]
        if backbone_only and best["stage"] == history[0]["stage"] and "loss" not in history[0]:
            return inherited
        rows = [row for row in self.directory.read_split_rows() if row["split"] == "train"]
        thumbnails = []
        for row in rows:
            with suppress(UnreadableImageError):
                thumbnails.append(self.metadata.decoder.decode(row["path"])[1])
        pixels = np.array(thumbnails, np.uint8).reshape(-1, *inherited.thumbnails.shape[1:])
        digests = frozenset(bytes.fromhex(row["digest"]) for row in rows)
        return inherited | Fingerprints(digests, pixels)
