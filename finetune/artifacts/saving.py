"""Writing a finished run."""

import zipfile
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from finetune._internal.files import open_text_output, write_atomically, write_csv, write_json
from finetune.artifacts.converted_backbone import get_converted_backbone
from finetune.artifacts.keras_archive import serialize_model, write_archive
from finetune.artifacts.metadata import BackboneMetadata, ModelMetadata
from finetune.artifacts.network import Network
from finetune.artifacts.result import TrainingResult
from finetune.artifacts.run_directory import RunDirectory
from finetune.artifacts.scores import write_scores
from finetune.data.dataset import Dataset
from finetune.data.images.geometry import Geometry
from finetune.heads.decoder import DecoderHead
from finetune.heads.linear import LinearHead
from finetune.planning.plan import Plan

if TYPE_CHECKING:
    import keras


def save_keras(model: keras.Model, temporary_path: Path) -> None:
    """Zip a sibling directory, since Keras's zip writer holds a second copy in memory."""
    model.save(unzipped := temporary_path.with_name("unzipped"), zipped=False)
    with zipfile.ZipFile(temporary_path, "w") as archive:
        for file in filter(Path.is_file, sorted(unzipped.rglob("*"))):
            archive.write(file, file.relative_to(unzipped))


def save_network(network: Network, geometry: Geometry, temporary_path: Path) -> None:
    """Write model.keras. Converted backbones are copied, without building them in Keras."""
    backbones = [*filter(None, map(get_converted_backbone, network.branches))]
    head: Any = network.head
    activation = network.task.describe_activation()
    if len(backbones) < len(network.branches) or type(head) not in (LinearHead, DecoderHead):
        save_keras(network.build_model(geometry), temporary_path)
        return
    with ExitStack() as stack:
        branches = [
            stack.enter_context(backbone.open_serialized(branch.name))
            for branch, backbone in zip(network.branches, backbones, strict=True)
        ]
        if isinstance(head, DecoderHead):
            head = serialize_model(head.model, temporary_path.with_name("head.weights.h5"))
        write_archive(temporary_path, geometry, branches, head, activation)


def save_model(
    directory: RunDirectory, plan: Plan, dataset: Dataset, result: TrainingResult
) -> None:
    network = result.network
    with write_atomically(directory.model) as temporary_path:
        save_network(network, plan.geometry, temporary_path)
    if network.ood_head:
        network.ood_head.save(directory.ood_head)
    backbones = tuple(
        BackboneMetadata(
            b.name,
            b.backbone.weights,
            b.backbone.size,
            b.feature_layers,
            bool(p.model.gain_in_16_bits) and not p.pyramid,
            p.precision == "int8" and not p.pyramid,
            p.pyramid.shape[1] if p.pyramid else None,
        )
        for b, p in zip(network.branches, plan.backbones, strict=False)
    )
    metadata = ModelMetadata(
        network.task, backbones, dataset.image_cache.decoder, network.int8_margin
    )
    write_json(directory.metadata, metadata.to_json())
    arrays: dict[str, np.ndarray] = {}
    for name, images in (("backbone", result.backbone_images), ("head", result.head_images)):
        digests = np.frombuffer(b"".join(sorted(images.digests)), np.uint8).reshape(-1, 16)
        arrays |= {f"{name}_digests": digests, f"{name}_thumbnails": images.thumbnails}
    with write_atomically(directory.learned) as temporary_path:
        np.savez(temporary_path, allow_pickle=False, **arrays)


def save_predictions(directory: RunDirectory, result: TrainingResult) -> None:
    task = result.network.task
    write_scores(directory.scores, task, result.scores)
    _write_predictions(directory.predictions, result)
    if unlabelled := result.scores.get("unlabelled"):
        pairs = zip(unlabelled.samples, unlabelled.outputs, strict=True)
        rows = ((s.name, *task.create_prediction("", output).to_row()) for s, output in pairs)
        with open_text_output(directory.unlabelled) as file:
            write_csv(file, [("path", *task.get_columns())])
            write_csv(file, rows)


def _write_predictions(path: Path, result: TrainingResult) -> None:
    """Write predictions.csv: every held-out image, the largest error first."""
    task, rows = result.network.task, []
    for split in (split for split in ("val", "test") if split in result.scores):
        samples, outputs, labels, _ = result.scores[split].attach_labels(task)
        errors = task.compute_errors(outputs, labels)
        for sample, output, label, error in zip(samples, outputs, labels, errors, strict=True):
            split_name = "train" if result.out_of_fold and split == "val" else sample.split
            cells = task.format_scored_prediction(output, label)
            rows.append((-error, (sample.name, split_name, str(sample.target), *cells)))
    with open_text_output(path) as file:
        write_csv(file, [("path", "split", "label", *task.get_scored_columns())])
        write_csv(file, (row for _, row in sorted(rows, key=lambda pair: pair[0])))
