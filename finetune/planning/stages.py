"""Adapts a recipe's stages to the backbone, the dataset size and the device count."""

import math
from dataclasses import replace
from typing import Any

from finetune.config.schema import AugmentConfig, ModelConfig, Recipe, Stage, TrainConfig
from finetune.errors import FinetuneError

_MAX_EPOCH_MULTIPLIER = 3  # the most that `min_steps` may lengthen a stage
_MIN_VIEW_SIZE = 128  # below this, or 2 * model.min_size, the last feature map degrades
_RECIPES_WITH_OPTIONAL_PROBE = ("tail", "full")


def resolve_stages(
    recipe: Recipe,
    train: TrainConfig,
    model: ModelConfig,
    image_count: int,
    devices: int,
    has_keras_objects: bool,
) -> tuple[Stage, ...]:
    """Return concrete stages. The `train` overrides apply to the last fine-tuning stage."""
    fine_tuning_indices = [index for index, stage in enumerate(recipe.stages) if not stage.solve]
    stages = []
    for index, stage in enumerate(recipe.stages):
        if not stage.solve:
            overrides = train.get_explicit_values() if index == fine_tuning_indices[-1] else {}
            stage = _adapt_to_model(stage, model) if recipe.pretrained else stage
            stage = adapt_to_data(replace(stage, **overrides), overrides, image_count, devices)
            if overrides.get("views") and stage.freeze == "0":
                raise FinetuneError(
                    "train.views has no effect with nothing frozen. Set train.freeze."
                )
            freeze = (model.tail or "tail") if stage.freeze == "tail" else stage.freeze
            views = 0 if freeze == "0" else min(stage.views, stage.epochs)
            stage = replace(stage, freeze=freeze, views=views)
        stages.append(stage)
    # A last probe would discard the head that the user's objects or settings were meant to train.
    keeps_keras_head = has_keras_objects or train.freeze == "all"
    if keeps_keras_head and recipe.name in _RECIPES_WITH_OPTIONAL_PROBE and fine_tuning_indices:
        return tuple(stages[: fine_tuning_indices[-1] + 1])
    return tuple(stages)


def compute_view_size(model: ModelConfig, size: int, augment: AugmentConfig) -> int:
    """Scale `size` for augmented views. `model.view_scale` is for the default random crops."""
    if model.view_scale == 1:
        return size
    # Milder crops magnify objects less, so their views must be larger.
    mean_area = (1 + augment.min_area) / 2 if augment.crop == "resized" else 1
    scale = model.view_scale * math.sqrt(2 * mean_area / (1 + AugmentConfig.min_area))
    return min(size, max(_MIN_VIEW_SIZE, 2 * model.min_size, round(size * scale / 8) * 8))


def _adapt_to_model(stage: Stage, model: ModelConfig) -> Stage:
    """Scale the training length and both learning rates by the model's multipliers."""
    lengths: dict[str, Any] = {
        key: getattr(stage, key) and max(1, round(getattr(stage, key) * model.effort))
        for key in ("views", "epochs", "min_steps")
    }
    head_lr_scale = stage.head_lr_scale * model.head_lr_scale / model.lr_scale
    return replace(stage, lr=stage.lr * model.lr_scale, head_lr_scale=head_lr_scale, **lengths)


def adapt_to_data(stage: Stage, overrides: dict[str, Any], image_count: int, devices: int) -> Stage:
    if stage.accumulate > 1 and devices > 1:
        raise FinetuneError("train.accumulate works on one device. Add devices=1, or leave it out.")
    micro_batch_count = stage.accumulate * devices
    if "batch_size" in overrides and stage.batch_size % micro_batch_count:
        raise FinetuneError(
            f"train.batch_size={stage.batch_size} must be a multiple of {micro_batch_count}: "
            "one micro-batch for each device or accumulated step."
        )
    batch_size = max(1, min(stage.batch_size, image_count) // micro_batch_count) * micro_batch_count
    steps_per_epoch = max(1, round(image_count / batch_size))
    epochs, lr = stage.epochs, stage.lr
    if "epochs" not in overrides:
        min_epochs = math.ceil(stage.min_steps / steps_per_epoch)
        epochs = min(max(epochs, min_epochs), _MAX_EPOCH_MULTIPLIER * epochs)
    if "lr" not in overrides and epochs * steps_per_epoch < stage.min_steps:
        # The first updates raise the loss, and a short stage has too few steps to recover.
        lr *= math.sqrt(epochs * steps_per_epoch / stage.min_steps)
    views = stage.views if "views" in overrides else stage.views * epochs // stage.epochs
    return replace(stage, batch_size=batch_size, epochs=epochs, views=views, lr=lr)
