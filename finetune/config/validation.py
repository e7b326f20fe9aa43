"""Validation of setting names, values and combinations."""

import difflib
from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from typing import Any

from finetune.config.schema import Config, list_settings
from finetune.errors import FinetuneError, create_unknown_value_error

# Names that other frameworks use for a setting.
_SYNONYMS = {
    "train.lr": "learning_rate",
    "train.epochs": "num_epochs n_epochs max_epochs",
    "train.batch_size": "batch bs",
    "train.weight_decay": "wd",
    "train.schedule": "scheduler lr_scheduler",
    "train.patience": "early_stopping",
    "model.size": "image_size img_size imgsz input_size resolution",
    "model.weights": "checkpoint",
    "model": "backbone arch architecture",
    "data.path": "dataset",
    "data.val_fraction": "validation_split val_split",
    "augment": "augmentation",
    "devices": "gpus",
    "hydra.run.dir": "output_dir",
}


def check_key(key: str) -> None:
    """Reject a dotted key that the schema lacks, and suggest the likely setting."""
    node: Any = Config()
    for depth, name in enumerate(path := key.split(".")):
        if isinstance(node, list):
            return
        names = [spec.name for spec in fields(node)] if is_dataclass(node) else []
        if name not in names:
            choices = [".".join([*path[:depth], name]) for name in names]
            choices = choices or [".".join(path[:depth])]
            raise create_unknown_value_error("setting", key, choices, _suggest_keys(key, choices))
        node = getattr(node, name)


def _suggest_keys(key: str, siblings: list[str]) -> list[str]:
    """Return the settings, in any group, whose leaf name or a synonym resembles that of `key`."""
    pairs = [(full_key, spec.name) for full_key, spec, _ in list_settings(Config())]
    pairs += [(full_key, name) for full_key, names in _SYNONYMS.items() for name in names.split()]
    closest = difflib.get_close_matches(key.split(".")[-1], [name for _, name in pairs], 1, 0.8)
    matches = [full_key for full_key, name in pairs if name in closest]
    top_matches = [match for match in matches if match.count(".") < 2]  # not model.pretrained.*
    return [match for match in matches if match in siblings] or top_matches or matches


def validate_config(config: Config) -> None:
    """Reject values that are out of range, and settings that conflict or have no effect."""
    for key, spec, value in list_settings(config):
        is_valid = spec.metadata.get("is_valid")
        if is_valid and value is not None and not is_valid(value):
            raise FinetuneError(f"{key} must be {spec.metadata['description']}, not {value}.")
    for find_conflicts in (_find_model_conflicts, _find_data_conflicts, _find_recipe_conflicts):
        if message := next(find_conflicts(config), None):
            raise FinetuneError(message)


def _find_model_conflicts(config: Config) -> Iterator[str]:
    model, recipe = config.model, config.recipe
    if model.name == "keras" and bool(model.path) == bool(model.application):
        yield "model=keras needs either model.path=FILE.keras or model.application=NAME."
    if model.name != "keras" and (model.path or model.application):
        yield "model.path and model.application have no effect without model=keras."
    if model.path and model.weights:
        yield "model.weights has no effect with model.path, which includes the weights."
    if model.name == "auto" and not model.weights and (model.mean or model.tail):
        yield "model.mean, model.std and model.tail belong to one backbone. Add model=NAME."
    if model.revision and not model.weights:
        yield "model.revision needs model.weights=HUB_ID."
    lengths = {None if values is None else len(values) for values in (model.mean, model.std)}
    if lengths not in ({None}, {3}) or min(model.std or [1]) <= 0:
        yield "model.mean and model.std go together, as three numbers each; std must be positive."
    if model.size and model.size < model.min_size:
        yield f"model.size must be {model.min_size} or more for {model.name}, not {model.size}."
    if model.weights and not recipe.pretrained:
        yield f"model.weights has no effect: recipe={recipe.name} starts from random weights."


def _find_data_conflicts(config: Config) -> Iterator[str]:
    data = config.data
    if data.path and data.name:
        yield "data.path and data.name are two sources. Set only one."
    if data.name == "":
        yield "data=tfds needs data.name=NAME, such as data.name=beans."
    if data.data_dir and not data.name:
        yield "data.data_dir has no effect without data=tfds."
    if (data.fold or 0) >= data.folds:
        yield f"data.fold must be from 0 to {data.folds - 1}, since data.folds={data.folds}."
    if data.fold is not None and data.val_fraction:
        yield "data.val_fraction has no effect with data.fold. Set data.folds instead."
    if (data.val_fraction or 0) + (data.test_fraction or 0) > 0.9:
        yield "data.val_fraction and data.test_fraction must sum to 0.9 or less."


def _find_recipe_conflicts(config: Config) -> Iterator[str]:
    train, stages, name = config.train, config.recipe.stages, config.recipe.name
    if config.recipe.is_probe_only:
        for key in train.get_explicit_values():
            yield (
                f"train.{key} has no effect: recipe={name} is a closed-form linear probe.\n"
                "Set probe.l2, or fine-tune with recipe=tail."
            )
        if config.augment.requires_fine_tuning:
            yield (
                f"augment has no effect: recipe={name} sees each image once, unaugmented.\n"
                "Leave it out, or fine-tune with recipe=tail."
            )
    if config.preset and config.model.name != "auto" and stages and config.model.size:
        yield "preset has no effect once model, model.size and recipe are all set."
    schedules = [stage.schedule for stage in stages if not stage.solve]
    if len(schedules) == len(stages) > 0 and config.probe.l2 is not None:
        yield f"probe.l2 has no effect: recipe={name} has no linear probe."
    schedule = train.schedule or (schedules[-1] if schedules else "cosine")
    if train.plateau_patience and schedule != "plateau":
        yield "train.plateau_patience has no effect without train.schedule=plateau."
    if len({stage.name for stage in stages}) < len(stages):
        yield f"the stages of recipe={name} need different names."
