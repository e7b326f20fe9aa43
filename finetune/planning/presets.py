"""Selects the backbones of a run and their input sizes."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import starmap
from typing import NamedTuple

from finetune.backbones.hub import BUILTIN_MODELS, Checkpoint, locate_checkpoint
from finetune.config.compose import load_model_config
from finetune.config.schema import Config, ModelConfig
from finetune.planning.hardware import Hardware
from finetune.planning.plan import BackbonePlan, DataSummary, Upgrade
from finetune.tasks import TASKS

FINE_GRAINED_MIN_CLASSES = 20
LOW_MEMORY_BYTES = 2.5e9
EMBEDDING_BACKBONE = "resnet18"  # the default model of embed and convert
EXPLICIT = "set explicitly"  # the reason for a choice that the user made
# With fewer images, a sample would cost as much as the upgrade, and its estimate would be noise.
MIN_IMAGES_FOR_UPGRADES = 400
_TINY_ENLARGEMENT, _MIN_TINY_SIZE = 1.6, 128  # the input size of tiny images
_DEMO_REASON = "sufficient for the demo's small digits"


class BackbonePreset(NamedTuple):
    sizes: dict[str, int]  # input size by backbone name
    reason: str


class BackboneChoice(NamedTuple):
    backbones: tuple[BackbonePlan, ...]
    reason: str
    size_reason: str
    upgrades: tuple[Upgrade, ...] = ()


SMALLEST = BackbonePreset({"mobilenet": 128}, "the smallest usable size")
QUICK = BackbonePreset({"mobilenet": 224}, "the best accuracy in a few seconds")
GOOD = BackbonePreset({"convnext": 160, "mobilenet": 160}, "the best accuracy for the time")
FINE = BackbonePreset({"convnext": 192, "mobilenet": 192}, "fine-grained classes need more pixels")
BEST = BackbonePreset(
    {"convnext": 224, "dinov2": 224, "mobilenet": 224}, "the highest accuracy for this ensemble"
)
_CONVNEXT_ONLY = [BackbonePreset({"convnext": size}, GOOD.reason) for size in (128, 160)]
# The largest fractions of the errors that ConvNeXt removes: beside MobileNet, and at 224 over 160.
_BACKBONE_ERROR_REDUCTION, _SIZE_ERROR_REDUCTION = 0.6, 0.2
PRESETS = (SMALLEST, QUICK, *_CONVNEXT_ONLY, GOOD, FINE, BEST)  # by increasing cost and accuracy


def plan_builtin_backbone(name: str, settings: ModelConfig | None = None) -> BackbonePlan:
    """Plan a built-in model with the user's overrides, without downloading its weights."""
    model = _apply_overrides(name, settings or ModelConfig())
    return BackbonePlan(model, locate_checkpoint(model, pretrained=False))


def plan_checkpoint_backbone(checkpoint: Checkpoint, settings: ModelConfig) -> BackbonePlan:
    """Plan any checkpoint, with the hyperparameters of the closest built-in model that apply."""
    model = (
        settings
        if settings.name == checkpoint.model
        else _apply_overrides(checkpoint.model, settings)
    )
    base, builtin = load_model_config(checkpoint.model), BUILTIN_MODELS[checkpoint.model]
    model = replace(model, pretrained=checkpoint.weights, min_size=checkpoint.min_size)
    if (checkpoint.family, checkpoint.options) != (builtin["family"], builtin["options"]):
        keeps_name = checkpoint.family == builtin["family"] != "vit"
        model = replace(
            model,
            name=model.name if keeps_name else checkpoint.family,
            tail=None if model.tail == base.tail else model.tail,
            cost=(base.cost or 0) * checkpoint.parameters / builtin["parameters"],
        )
    if checkpoint.weights.size != base.pretrained.size:
        model = replace(
            model,
            train_size=None if model.train_size == base.train_size else model.train_size,
            solve_size=None if model.solve_size == base.solve_size else model.solve_size,
        )
    return BackbonePlan(model, checkpoint)


def is_backbone_explicit(model: ModelConfig) -> bool:
    return model.name != "auto" or bool(model.weights)


def iterate_backbone_choices(
    config: Config,
    data: DataSummary,
    hardware: Hardware,
    explicit_backbone: BackbonePlan | None,
    is_fine_tuning: bool,
) -> Iterator[BackboneChoice]:
    """Yield the preferred backbones and sizes, then cheaper alternatives for `time_limit`."""
    if data.prior_backbones:
        reason = "those of the previous run, whose head is the prior of the new one"
        yield BackboneChoice(data.prior_backbones, reason, "as in the previous run")
        return
    if explicit_backbone:
        backbone, reason = explicit_backbone, EXPLICIT
    elif is_fine_tuning:
        name, reason = _select_trainable_model(config, hardware)
        backbone = plan_builtin_backbone(name, config.model)
    else:
        yield from _iterate_presets(config, data, hardware)
        return
    if config.model.size:
        yield BackboneChoice((replace(backbone, size=config.model.size),), reason, EXPLICIT)
        return
    size, size_reason = _select_input_size(config, data, backbone, is_fine_tuning)
    yield BackboneChoice((_set_input_size(backbone, size),), reason, size_reason)
    for scale in (0.85, 0.7, 0.57) if backbone.checkpoint else ():
        reduced_size = max(2 * backbone.model.min_size, round(size * scale / 16) * 16)
        backbones = (_set_input_size(backbone, min(size, reduced_size)),)
        yield BackboneChoice(backbones, reason, "the largest that fits in time_limit")


def _iterate_presets(
    config: Config, data: DataSummary, hardware: Hardware
) -> Iterator[BackboneChoice]:
    preferred, reason = _select_preset(config, data, hardware)
    max_size, size_reason = math.inf, EXPLICIT if config.model.size else None
    if data.is_demo:
        size_reason = size_reason or _DEMO_REASON
    elif data.tiny_side and preferred is not BEST:
        max_size = max(_MIN_TINY_SIZE, _TINY_ENLARGEMENT * data.tiny_side // 32 * 32)
        size_reason = size_reason or f"enough for images of {data.tiny_side} pixels"

    def plan_backbone(name: str, size: float) -> BackbonePlan:
        backbone = plan_builtin_backbone(name, config.model)
        demo_size = backbone.model.demo_size if data.is_demo else None
        return _set_input_size(backbone, config.model.size or demo_size or int(min(size, max_size)))

    is_testable = data.train_count >= MIN_IMAGES_FOR_UPGRADES and not data.is_demo
    is_testable &= TASKS[data.task].loss_tracks_error
    if preferred in (GOOD, FINE) and is_testable and config.time_limit is None:
        small_size = min(GOOD.sizes["convnext"], max_size - 32)
        small, large = (plan_backbone("convnext", n) for n in (small_size, BEST.sizes["convnext"]))
        upgrades = [Upgrade(large if preferred is FINE else small, _BACKBONE_ERROR_REDUCTION)]
        if upgrades[0].backbone != large:
            upgrades.append(Upgrade(large, _SIZE_ERROR_REDUCTION))
        yield BackboneChoice(
            tuple(starmap(plan_backbone, QUICK.sizes.items())),
            "the cheapest runs first",
            size_reason or "the pretraining size",
            tuple(upgrades),
        )
    for preset in PRESETS[PRESETS.index(preferred) :: -1]:
        yield BackboneChoice(
            tuple(starmap(plan_backbone, preset.sizes.items())),
            reason if preset is preferred else "the best that fits in time_limit",
            size_reason or preset.reason,
        )


def _select_preset(
    config: Config, data: DataSummary, hardware: Hardware
) -> tuple[BackbonePreset, str]:
    if config.preset == "quick":
        return QUICK, "preset=quick"
    if hardware.memory < LOW_MEMORY_BYTES:
        return QUICK, "this machine has too little memory for a larger backbone"
    if is_best_requested(config):
        return BEST, "preset=best" if config.preset else "time_limit allows preset=best"
    if hardware.gpu_count:
        return BEST, "a GPU runs all three quickly"
    return (FINE if data.class_count >= FINE_GRAINED_MIN_CLASSES else GOOD), "preset=good"


def is_best_requested(config: Config) -> bool:
    return config.preset == "best" or (config.preset is None and config.time_limit is not None)


def _select_trainable_model(config: Config, hardware: Hardware) -> tuple[str, str]:
    if not config.recipe.pretrained:
        return "resnet18", "it converges fastest from random weights"
    for block in (config.train.freeze, *(stage.freeze for stage in config.recipe.stages)):
        for name in ("convnext", "resnet18", "mobilenet", "inception", "dinov2"):
            block_prefix = re.split(r"[\d._]", load_model_config(name).tail or "")[0]
            if block and block.startswith(block_prefix):
                return name, f'it has the block "{block}"'
    if config.preset == "quick" or hardware.memory < LOW_MEMORY_BYTES:
        return "mobilenet", "the fastest and smallest to fine-tune"
    return "convnext", "fine-tuning trains one backbone, and this is the most accurate"


def _select_input_size(
    config: Config, data: DataSummary, backbone: BackbonePlan, is_fine_tuning: bool
) -> tuple[int, str]:
    model = backbone.model
    is_accurate_probe = not is_fine_tuning and config.preset != "quick"
    is_fine_grained = is_accurate_probe and data.class_count >= FINE_GRAINED_MIN_CLASSES
    if backbone.size:
        return backbone.size, "the model's input size"
    if data.is_demo and model.demo_size:
        return model.demo_size, _DEMO_REASON
    needs_pretrained_size = is_fine_grained or is_best_requested(config)
    if model.solve_size and is_accurate_probe:
        size = max(model.solve_size, model.pretrained.size if needs_pretrained_size else 0)
        return size, "a linear probe gains from a larger input than fine-tuning uses"
    if model.train_size and not needs_pretrained_size:
        return model.train_size, "nearly as accurate as the pretraining size, and faster"
    return model.pretrained.size, "the pretraining size"


def _set_input_size(backbone: BackbonePlan, size: int) -> BackbonePlan:
    step = backbone.checkpoint.size_step if backbone.checkpoint else 1
    return replace(backbone, size=max(step, size - size % step))


def _apply_overrides(name: str, settings: ModelConfig) -> ModelConfig:
    """Return the built-in config `name`, with the values that the user changed in `settings`."""
    base = load_model_config(settings.name)
    changed = {key: value for key, value in vars(settings).items() if value != getattr(base, key)}
    return replace(load_model_config(name), **changed)
