"""Finding the backbone that the settings name, and building those of a plan."""

import json
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from finetune._internal.console import log_warning
from finetune._internal.files import compute_checksum
from finetune._internal.tensorflow_setup import load_tensorflow
from finetune.artifacts.run_directory import RunDirectory
from finetune.artifacts.saved_run import SavedRun
from finetune.backbones.hub import BUILTIN_MODELS, locate_checkpoint
from finetune.backbones.pyramid import build_pretrained_pyramid, build_pyramid
from finetune.config.schema import ModelConfig, Weights
from finetune.errors import FinetuneError
from finetune.heads.linear import LinearHead
from finetune.planning.plan import BackbonePlan
from finetune.planning.presets import (
    EMBEDDING_BACKBONE,
    is_backbone_explicit,
    plan_builtin_backbone,
    plan_checkpoint_backbone,
)
from finetune.tasks import Task
from finetune.tasks.transfer import SharedOutputs

if TYPE_CHECKING:
    from finetune.artifacts.network import Branch
    from finetune.backbones.backbone import Backbone
    from finetune.backbones.graph import Graph


type FeatureColumns = dict[tuple[int, object], slice]  # by (branch index, feature layer)


class _PreviousModel(NamedTuple):
    graphs: dict[int, Graph]  # by branch index; each is removed on use, since training mutates it
    head: Any
    columns: FeatureColumns


def plan_explicit_backbone(model: ModelConfig, pretrained: bool = True) -> BackbonePlan | None:
    """Return the backbone that `model` names, or None if the choice is left to `resolve_plan`."""
    if run := _open_weights_run(model):
        return _plan_run_backbone(run, model)
    if model.name == "keras":
        weights, cost, size = _describe_custom_backbone(
            json.dumps(asdict(model)), _hash_files(model)
        )
        return BackbonePlan(replace(model, pretrained=weights, cost=cost), size=size)
    if not is_backbone_explicit(model):
        return None
    return plan_checkpoint_backbone(locate_checkpoint(model, pretrained), model)


def plan_prior_backbones(model: ModelConfig, task: Task) -> tuple[BackbonePlan, ...]:
    """Return all backbones of the run in `model.weights`, if its head can be the prior."""
    if not (run := _open_weights_run(model)) or not SharedOutputs.find(task, run.task):
        return ()
    sizes = [backbone.size for backbone in run.metadata.backbones]
    if model.size and {*sizes} != {model.size}:
        log_warning(
            f"model.size={model.size} discards the head of {run.path}, which needs the features "
            f"of {sizes[0]}-pixel images. Leave model.size out to keep it."
        )
        return ()
    return tuple(_plan_run_backbone(run, model, index) for index in range(len(sizes)))


def plan_embedding_backbone(model: ModelConfig) -> BackbonePlan:
    """Return one backbone, at the input size of its weights unless `model.size` is set."""
    plan = plan_explicit_backbone(model) or plan_builtin_backbone(EMBEDDING_BACKBONE, model)
    return replace(plan, size=model.size or plan.size or plan.model.pretrained.size)


def load_backbone(plan: BackbonePlan, seed: int | None = None) -> Backbone:
    """Build the backbone with its pretrained weights or, with a `seed`, with random ones."""
    load_tensorflow()
    from finetune.backbones import backbone, custom

    if pyramid := plan.pyramid:
        if plan.checkpoint:
            return build_pretrained_pyramid(plan.checkpoint, pyramid)
        height, width = pyramid.tile_shape
        square = load_backbone(replace(plan, pyramid=None, size=plan.model.size or height))
        return build_pyramid(
            replace(square, graph=custom.resize_graph(square.graph, height, width)), pyramid
        )
    if plan.checkpoint:
        return backbone.build_backbone(plan.checkpoint, plan.size, seed)
    if plan.run:
        key = str(plan.run), load_previous_run(plan).identity
        if not plan.branch_index or plan.branch_index not in _load_previous_model(*key).graphs:
            _load_previous_model.cache_clear()
        graph = _load_previous_model(*key).graphs.pop(plan.branch_index)
        return backbone.Backbone(custom.resize_graph(graph, plan.size), plan.model.pretrained)
    loaded = custom.load_custom_backbone(plan.model)
    mean, std = plan.model.mean or loaded.weights.mean, plan.model.std or loaded.weights.std
    loaded = backbone.Backbone(loaded.graph, replace(loaded.weights, mean=mean, std=std))
    if seed is not None:
        backbone.randomize_weights(loaded, seed)
    return loaded


def load_previous_run(plan: BackbonePlan) -> SavedRun:
    """Open the run that `model.weights` names, and check that its model is unchanged."""
    run = SavedRun(RunDirectory(Path(str(plan.run))))
    if run.identity != plan.model.pretrained.revision:
        raise FinetuneError(
            f"model.weights={run.path} has changed since this run began. Start a new run."
        )
    return run


def load_previous_head(run: SavedRun) -> tuple[LinearHead, FeatureColumns]:
    """Return the linear head of the run in `model.weights`, and the layout of its features."""
    model = _load_previous_model(str(run.path), run.identity)
    return model.head, model.columns


def list_columns(branches: Sequence[Branch]) -> FeatureColumns:
    columns: FeatureColumns = {}
    start = 0
    for index, branch in enumerate(branches):
        for layer in branch.feature_layers:
            stop = start + branch.backbone.get_feature_width(layer)
            columns[index, layer], start = slice(start, stop), stop
    return columns


@lru_cache(maxsize=1)
def _load_previous_model(path: str, identity: str) -> _PreviousModel:
    """Loading takes seconds, so one load serves each backbone and the head of a job."""
    network = SavedRun(RunDirectory(Path(path))).network
    graphs = dict(enumerate(branch.backbone.graph for branch in network.branches))
    return _PreviousModel(graphs, network.head, list_columns(network.branches))


@lru_cache(maxsize=8)
def _describe_custom_backbone(settings: str, _: tuple[str, ...]) -> tuple[Weights, float, int]:
    """Return its weights, cost and size. Training builds it again, under its strategy.

    A sweep's trials share the result, for the same JSON `settings` and file checksums.
    """
    custom = load_backbone(BackbonePlan(ModelConfig.from_json(json.loads(settings))))
    products, values = custom.graph.count_operations()
    return custom.weights, (products + 100 * values) * (224 / custom.size) ** 2 / 1e9, custom.size


def _hash_files(model: ModelConfig) -> tuple[str, ...]:
    paths = (Path(name) for name in (model.path, model.weights) if name)
    return tuple(compute_checksum(path) for path in paths if path.is_file())


def _open_weights_run(model: ModelConfig) -> SavedRun | None:
    directory = RunDirectory(Path(model.weights or ""))
    run = SavedRun(directory) if model.weights and directory.metadata.exists() else None
    if run and run.task.is_dense:
        raise FinetuneError(
            f"model.weights={run.path} has task={run.task.name}, and keeps only a part of its "
            "backbone.\nTrain on the old and the new images together; their features are cached."
        )
    return run


def _plan_run_backbone(run: SavedRun, settings: ModelConfig, index: int = 0) -> BackbonePlan:
    """A previous run supplies its backbone `index`, with that backbone's model settings."""
    saved, plan = run.metadata.backbones[index], run.directory.read_plan()
    model = settings
    if index or settings.name != saved.name:
        model = plan.backbones[index].model if plan else run.directory.read_config().model
        default = plan_builtin_backbone(saved.name).model if saved.name in BUILTIN_MODELS else model
        model = replace(
            model,
            tail=model.tail if index else settings.tail or model.tail,
            cost=model.cost or default.cost,
            gain_in_16_bits=model.gain_in_16_bits or default.gain_in_16_bits,
        )
    fit = run.metadata.decoder.geometry.fit
    weights = replace(saved.weights, source=str(run.path), revision=run.identity, fit=fit)
    model = replace(model, pretrained=weights)
    return BackbonePlan(model, run=str(run.path), size=saved.size, branch_index=index)
