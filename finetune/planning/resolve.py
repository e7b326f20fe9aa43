"""Resolves the config, the dataset summary and the hardware into a Plan. Reads no images."""

from collections.abc import Iterator, Sequence

from finetune.config.compose import load_recipe
from finetune.config.schema import AugmentConfig, Config, Recipe
from finetune.data.images.geometry import Geometry
from finetune.data.splits import SplitRule
from finetune.errors import FinetuneError, create_unknown_value_error, format_list
from finetune.planning.cost_model import estimate_seconds
from finetune.planning.dense import iterate_dense_plans
from finetune.planning.hardware import Hardware
from finetune.planning.plan import BackbonePlan, DataSummary, Plan, Upgrade, format_duration
from finetune.planning.presets import (
    EXPLICIT,
    LOW_MEMORY_BYTES,
    is_backbone_explicit,
    is_best_requested,
    iterate_backbone_choices,
)
from finetune.planning.runtime import select_runtime
from finetune.planning.stages import compute_view_size, resolve_stages
from finetune.tasks import TASKS

_MIN_IMAGES_FOR_TEST_SPLIT = 2000
_MIN_IMAGES_FOR_FULL_RECIPE = 2000  # on a GPU
_MIN_IMAGES_PER_CLASS_FOR_REFINE = 10
# With enough data, fine-tuning these improves on their linear probe, so recipe=auto does it.
_MODELS_TO_REFINE = {"resnet18", "inception"}
_MIN_MEMORY_TO_REFINE_ENSEMBLE = 5e9  # bytes; preset=best peaks at about 4.2 GB
_USABLE_TIME_FRACTION = 0.92  # The estimate is not exact.
_FINE_TUNING_OBJECTS = {"callbacks", "loss", "optimizer"}
# The train.* settings that each of a Python caller's objects replaces.
_REPLACED_SETTINGS = {
    "optimizer": "optimizer lr head_lr_scale weight_decay schedule warmup accumulate",
    "loss": "label_smoothing",
}


def resolve_plan(
    config: Config,
    data: DataSummary,
    hardware: Hardware,
    explicit_backbone: BackbonePlan | None = None,
    python_objects: Sequence[str] = (),
    devices: int | None = None,
) -> Plan:
    """Return the preferred plan, or under `time_limit` the best one that is expected to fit.

    `explicit_backbone` is the one that the settings name, `python_objects` names the Keras objects
    that the caller passed, and `devices` is the replica count of the caller's strategy.
    """
    _check_python_objects(config, python_objects)
    devices = devices or config.devices or max(1, hardware.gpu_count)
    if TASKS[data.task].is_dense:
        plans = iterate_dense_plans(config, data, hardware, explicit_backbone, python_objects)
    else:
        plans = _iterate_plans(config, data, hardware, explicit_backbone, python_objects, devices)
    if config.time_limit is None:
        return next(plans)
    for plan in plans:
        if plan.expected_seconds <= _USABLE_TIME_FRACTION * config.time_limit:
            return plan
    if (seconds := plan.expected_seconds) <= config.time_limit:
        return plan
    raise FinetuneError(
        f"time_limit={config.time_limit:g} is too short: the cheapest plan for these "
        f"{data.image_count:,} images needs about {format_duration(seconds)}.\n"
        f"Set time_limit={seconds / _USABLE_TIME_FRACTION + 1:.0f}, or use fewer images."
    )


def get_explicit_task(config: Config) -> str | None:
    """Return the validated `task` setting, or None if the task is inferred from the labels."""
    if config.task not in (choices := ["auto", *TASKS]):
        raise create_unknown_value_error("task", config.task, choices)
    return None if config.task == "auto" else config.task


def check_hardware(plan: Plan, hardware: Hardware) -> None:
    """Reject resuming a run on a machine that lacks its automatically selected precision."""
    supported = {"float32", "int8", *(["bfloat16"] if hardware.has_bfloat16 else [])}
    unsupported = {backbone.precision for backbone in plan.candidates} - supported
    is_explicit = plan.reasons["precision"] in (EXPLICIT, "as given")  # as older plans word it
    if unsupported and not hardware.gpu_count and not is_explicit:
        raise FinetuneError(
            f"this run computes in {format_list(unsupported)}, which this machine lacks.\n"
            "Resume it on hardware like the original, or start a new run."
        )


def _iterate_plans(
    config: Config,
    data: DataSummary,
    hardware: Hardware,
    explicit_backbone: BackbonePlan | None,
    python_objects: Sequence[str],
    devices: int,
) -> Iterator[Plan]:
    """Yield the preferred plan, then progressively cheaper ones."""
    trigger = _find_fine_tuning_trigger(config, python_objects)
    fit, fit_reason = _select_resize_mode(config, explicit_backbone)
    is_named = config.model.name in _MODELS_TO_REFINE and not config.model.weights
    is_named &= config.preset != "quick" and not config.recipe.stages and not data.is_demo
    should_refine = is_named or is_best_requested(config)
    is_fine_tuning = bool(trigger) or (is_named and _has_enough_data_to_refine(data))
    choices = iterate_backbone_choices(config, data, hardware, explicit_backbone, is_fine_tuning)
    augment = _resolve_augmentation(config, data)
    # A GPU computes feature maps faster than a disk reads them. A callback may change any weight.
    caches_prefix = not hardware.gpu_count and "callbacks" not in python_objects
    for rank, choice in enumerate(choices):
        model = choice.backbones[0].model
        size = max(b.size for b in (*choice.backbones, *(u.backbone for u in choice.upgrades)))
        recipes = _iterate_recipes(config, data, hardware, trigger, should_refine, rank == 0)
        for recipe, recipe_reason in recipes:
            is_cpu = recipe.pretrained and devices == 1 and not hardware.gpu_count
            backbones = tuple(
                select_runtime(item, config, hardware, is_cpu, n > 0 or recipe.is_probe_only)
                for n, item in enumerate(choice.backbones)
            )
            must_win = not trigger and not recipe.is_probe_only
            split, train_count = _resolve_split(config, data, recipe, must_win)
            has_objects = not _FINE_TUNING_OBJECTS.isdisjoint(python_objects)
            stages = resolve_stages(recipe, config.train, model, train_count, devices, has_objects)
            view_size = backbones[0].size
            if recipe.pretrained and not data.is_demo:
                view_size = compute_view_size(model, view_size, augment)
            workload = stages, view_size, data, train_count, hardware, caches_prefix
            seconds, final_seconds = estimate_seconds(backbones, *workload)
            upgrades = []
            for upgrade in choice.upgrades:
                backbone = select_runtime(upgrade.backbone, config, hardware, is_cpu, True)
                upgraded_seconds, _ = estimate_seconds((backbone, *backbones), *workload)
                upgrades.append(Upgrade(backbone, upgrade.max_error_reduction, upgraded_seconds))
            yield Plan(
                task=data.task,
                backbones=backbones,
                geometry=Geometry(size, model.pretrained.crop, model.pretrained.interpolation, fit),
                split=split,
                recipe=recipe.name,
                pretrained=recipe.pretrained,
                stages=stages,
                view_size=view_size,
                augment=augment,
                upgrades=tuple(upgrades),
                balanced=config.data.class_weights == "balanced",
                l2=config.probe.l2,
                must_win=must_win,
                caches_prefix=caches_prefix,
                has_prior=bool(data.prior_backbones),
                seed=config.seed,
                devices=devices,
                frozen_batch=_compute_extraction_batch_size(size, hardware),
                python_objects=tuple(python_objects),
                expected_seconds=round(seconds, 1),
                seconds_for_fitting=config.time_limit and config.time_limit - final_seconds,
                reasons={
                    "task": data.task_reason,
                    "backbones": choice.reason,
                    "pixels": choice.size_reason,
                    "fit": fit_reason,
                    "precision": _explain_precision(config, backbones),
                    "recipe": recipe_reason,
                    "validation": _explain_validation(split),
                },
            )


def _find_fine_tuning_trigger(config: Config, python_objects: Sequence[str]) -> str | None:
    """Return the first setting or argument that requires fine-tuning, if there is one."""
    if config.recipe.stages:
        return None if config.recipe.is_probe_only else f"recipe={config.recipe.name}"
    triggers = [
        *(f"train.{key}" for key in config.train.get_explicit_values()),
        *(["augment"] if config.augment.requires_fine_tuning else []),
        *(name for name in python_objects if name in _FINE_TUNING_OBJECTS),
    ]
    return triggers[0] if triggers else None


def _check_python_objects(config: Config, python_objects: Sequence[str]) -> None:
    explicit_keys = config.train.get_explicit_values().keys()
    for name in python_objects:
        if name in _FINE_TUNING_OBJECTS and config.recipe.is_probe_only:
            raise FinetuneError(
                f"{name} has no effect: recipe={config.recipe.name} is a closed-form linear probe."
                "\nLeave it out, or fine-tune with recipe=tail."
            )
        if replaced := explicit_keys & _REPLACED_SETTINGS.get(name, "").split():
            raise FinetuneError(f"train.{min(replaced)} has no effect on a custom {name}.")


def _iterate_recipes(
    config: Config,
    data: DataSummary,
    hardware: Hardware,
    trigger: str | None,
    should_refine: bool,
    has_time: bool,
) -> Iterator[tuple[Recipe, str]]:
    """Yield the candidate recipes with their reasons, the preferred one first."""
    if config.recipe.stages:
        yield config.recipe, EXPLICIT
    elif trigger:
        is_full = hardware.gpu_count and data.train_count >= _MIN_IMAGES_FOR_FULL_RECIPE
        yield load_recipe("full" if is_full else "tail"), f"{trigger} requires fine-tuning"
    else:
        reason = "a closed-form linear probe on frozen features"
        if should_refine:
            is_ensemble = not is_backbone_explicit(config.model)
            resources = {
                "data": _has_enough_data_to_refine(data),
                "memory": not is_ensemble or hardware.memory >= _MIN_MEMORY_TO_REFINE_ENSEMBLE,
            }
            lacking = next((name for name, is_enough in resources.items() if not is_enough), None)
            if has_time and not lacking:
                yield load_recipe("refine"), "fine-tuning is kept if it beats the linear probe"
            reason += f"; too little {lacking or 'time'} for fine-tuning"
        yield load_recipe("probe"), reason


def _has_enough_data_to_refine(data: DataSummary) -> bool:
    return data.train_count >= max(200, _MIN_IMAGES_PER_CLASS_FOR_REFINE * data.class_count)


def _resolve_split(
    config: Config, data: DataSummary, recipe: Recipe, must_win: bool
) -> tuple[SplitRule, int]:
    """Return the split rule, and the approximate number of training images that it leaves."""
    val, test = config.data.val_fraction, config.data.test_fraction
    data.check_split_fractions(val, test)
    non_test_count = data.train_count + data.val_count
    if test is None and data.is_demo:
        test = 0.2
    elif test is None:
        test = 0.1 if not data.test_count and non_test_count >= _MIN_IMAGES_FOR_TEST_SPLIT else 0
    if config.data.fold is not None:
        train_count = non_test_count * (1 - test) * (1 - 1 / config.data.folds)
        return SplitRule(0, test, config.data.fold, config.data.folds), max(1, round(train_count))
    out_of_fold, val = not data.val_count and not val, val or 0.0
    if out_of_fold and not recipe.is_probe_only:
        # The validation split is larger if it gives the only metric, or selects between models.
        val = 0.2 if not (test or data.test_count) else 0.15 if must_win else 0.1
    rule = SplitRule(val, test, out_of_fold=out_of_fold)
    return rule, max(1, round(data.train_count * (1 - test - val)))


def _select_resize_mode(config: Config, backbone: BackbonePlan | None) -> tuple[str, str]:
    if config.data.fit:
        return config.data.fit, EXPLICIT
    if backbone and backbone.run:
        return backbone.model.pretrained.fit, "as in the previous run"
    return "squash", "the model sees the whole image"


def _resolve_augmentation(config: Config, data: DataSummary) -> AugmentConfig:
    if data.is_demo and config.augment == AugmentConfig():
        return AugmentConfig(hflip=False, min_area=0.8)  # Flips and tight crops change a digit.
    return config.augment


def _compute_extraction_batch_size(size: int, hardware: Hardware) -> int:
    """Activations determine peak memory, so the batch size shrinks with the input area."""
    limit = 64 if hardware.gpu_count else 8 if hardware.memory < LOW_MEMORY_BYTES else 16
    return max(1, min(limit, round(limit * (256 / size) ** 2)))


def _explain_precision(config: Config, backbones: Sequence[BackbonePlan]) -> str:
    if config.precision != "auto":
        return EXPLICIT
    if any(backbone.precision != "float32" for backbone in backbones):
        return "the fastest here; low-margin predictions are recomputed in float32"
    if any(backbone.model.gain_in_16_bits for backbone in backbones):
        return "this machine has no fast half precision"
    return "half precision could change this backbone's predictions"


def _explain_validation(split: SplitRule) -> str:
    if not split.out_of_fold:
        return EXPLICIT
    if split.val_fraction:
        return "fine-tuning is evaluated on a held-out split"
    return "leave-one-group-out, so every image is also used for training"
