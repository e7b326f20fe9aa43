"""The plan of a dense task: its backbones, the shape of their input, and the decoder's stages."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import cast

from finetune.backbones.pyramid import Pyramid
from finetune.config.schema import NO_AUGMENTATION, Config, DataConfig, Stage
from finetune.data.images.geometry import Geometry, Shape
from finetune.data.splits import SplitRule
from finetune.errors import FinetuneError
from finetune.heads.decoder import CELL_SIZE
from finetune.planning.cost_model import estimate_dense_seconds
from finetune.planning.hardware import Hardware
from finetune.planning.plan import BackbonePlan, DataSummary, Plan, Upgrade
from finetune.planning.presets import (
    EXPLICIT,
    LOW_MEMORY_BYTES,
    is_best_requested,
    plan_builtin_backbone,
)
from finetune.planning.runtime import select_runtime
from finetune.planning.stages import adapt_to_data
from finetune.tasks import TASKS
from finetune.tasks.dense import DecoderTask, DenseTask, Schedule

_MAX_TILE_CELLS = 1100  # about 33 squared
_MIN_CELLS, _MAX_CELLS = 8, 96  # in the side of a square input
_MAX_ENLARGEMENT = 1.2  # of the images, unless that leaves fewer than `_SMALL_IMAGE_CELLS`
_SMALL_IMAGE_CELLS = 16
_MAX_ASPECT_RATIO = 8
_BEST_SCALE = 1.15  # of the resolution
_BATCH_CELLS, _MAX_BATCH_SIZE = 4500, 8
_MAX_STEPS = 6000  # beyond this, a larger data set gets fewer epochs
_MAX_IMAGES_FOR_VIEWS = 2000
_ERROR_REDUCTION = 0.3  # the fraction of a MobileNet detector's error that DINOv2 removes
_DECODER = Stage(
    "decoder",
    freeze="all",
    min_steps=250,
    optimizer="muon",
    lr=16e-3,
    head_lr_scale=1,
    weight_decay=0.05,
)
_TAIL = Stage("tail", freeze="tail", epochs=4, min_steps=100, lr=2e-4, weight_decay=0.05)
_TRAIN_SETTINGS = "epochs views batch_size optimizer lr head_lr_scale weight_decay warmup freeze"


def iterate_dense_plans(
    config: Config,
    data: DataSummary,
    hardware: Hardware,
    explicit_backbone: BackbonePlan | None,
    python_objects: Sequence[str],
) -> Iterator[Plan]:
    """Yield the preferred plan, then progressively cheaper ones."""
    task = cast(type[DenseTask], TASKS[data.task])
    _reject_settings(config, task, python_objects)
    side, size_reason = _select_resolution(config, data)
    split, train_count = _resolve_split(config.data, data, task)
    augment = replace(config.augment, hflip=False) if data.has_sides else config.augment
    backbones, backbone_reason = _select_backbones(config, task, hardware, explicit_backbone)
    choices = [
        (backbones, side, is_best) for is_best in dict.fromkeys([is_best_requested(config), False])
    ]
    if not config.model.size:
        side /= _BEST_SCALE if is_best_requested(config) else 1
        choices += [(backbones, side * scale, False) for scale in (1, 0.8)]
        cheapest = (
            backbones if explicit_backbone else [plan_builtin_backbone("mobilenet", config.model)]
        )
        choices += [(cheapest, side * scale, False) for scale in (1, 0.75, 0.5)]
    for rank, (backbones, side, is_best) in enumerate(choices):
        grid, tiles = _divide_into_cells(
            side, data.frame_size[0] / data.frame_size[1], bool(config.model.size)
        )
        planned = tuple(
            select_runtime(
                _set_pyramid(b, task, grid, tiles), config, hardware, not hardware.gpu_count, True
            )
            for b in backbones
        )
        height, width = max(cast(Pyramid, backbone.pyramid).shape for backbone in planned)
        stages = _resolve_stages(
            config, data.schedule, planned[0], math.prod(grid), train_count, is_best
        )
        workload, upgrades = (stages, data, train_count, hardware), []
        seconds, final_seconds = estimate_dense_seconds(planned, *workload)
        if len(planned) > 1 and _should_defer_backbone(config, data, hardware, python_objects):
            small_seconds, _ = estimate_dense_seconds(planned[1:], *workload)
            total, condition = round(small_seconds + seconds, 1), "the validation error is high"
            upgrades = [Upgrade(planned[0], _ERROR_REDUCTION, total, condition)]
            planned, seconds = planned[1:], small_seconds
            backbone_reason = "the cheapest runs first"
        limited = "the best that fits in time_limit"
        yield Plan(
            task=data.task,
            backbones=planned,
            geometry=Geometry(height, 1.0, "bicubic", "squash", width),
            split=split,
            recipe=stages[-1].name,
            pretrained=True,
            stages=stages,
            view_size=height,
            upgrades=tuple(upgrades),
            grid=grid,
            tail_precision=_select_tail_precision(config, hardware, planned[0]),
            augment=augment,
            balanced=False,
            l2=None,
            must_win=False,
            seed=config.seed,
            devices=1,
            frozen_batch=max(2, min(8, 2 * _BATCH_CELLS // math.prod(grid))),
            python_objects=tuple(python_objects),
            expected_seconds=round(seconds, 1),
            seconds_for_fitting=config.time_limit and config.time_limit - final_seconds,
            reasons={
                "task": data.task_reason,
                "backbones": limited if rank else backbone_reason,
                "pixels": limited if rank else size_reason,
                "fit": "the model sees the whole image, at about its aspect ratio",
                "precision": EXPLICIT
                if config.precision != "auto"
                else "the fastest here; evaluation is in float32",
                "recipe": _describe_stages(stages),
                "validation": "every image is scored without its group"
                if stages[0].solve
                else "the decoder is evaluated on images that it has not seen",
            },
        )


def _reject_settings(config: Config, task: type[DenseTask], python_objects: Sequence[str]) -> None:
    has_decoder, train = issubclass(task, DecoderTask), config.train.get_explicit_values()
    recipes = ("auto", "probe", "tail", "refine") if has_decoder else ("auto", "probe")
    objects = ("callbacks", "optimizer") if has_decoder else ()
    is_unsupported = {
        **{f"train.{key}": not has_decoder or key not in _TRAIN_SETTINGS.split() for key in train},
        **{name: name not in objects for name in python_objects},
        f"recipe={config.recipe.name}": config.recipe.name not in recipes,
        "augment": not has_decoder and config.augment.requires_fine_tuning,
        "data.fold": not has_decoder and config.data.fold is not None,
        "augment.mixup": config.augment.mixup,
        "augment.cutmix": config.augment.cutmix,
        "probe.l2": config.probe.l2,
        f"data.fit={config.data.fit}": config.data.fit not in (None, "squash"),
        f"devices={config.devices}": config.devices not in (None, 1),
    }
    if name := next(filter(is_unsupported.get, is_unsupported), None):
        raise FinetuneError(f"task={task.name} does not support {name}. Leave it out.")
    if train.get("freeze") not in (None, "all", "tail"):
        raise FinetuneError(f"with task={task.name}, train.freeze must be all or tail.")


def _select_backbones(
    config: Config, task: type[DenseTask], hardware: Hardware, explicit: BackbonePlan | None
) -> tuple[list[BackbonePlan], str]:
    if explicit:
        return [explicit], EXPLICIT
    if config.preset == "quick" or hardware.memory < LOW_MEMORY_BYTES:
        names, reason = ["mobilenet"], "the fastest and smallest"
    elif task.stride:
        names, reason = ["dinov2", "mobilenet"], "one recognizes regions, and one finds their edges"
    else:
        names, reason = ["dinov2"], "its patches separate defects best"
    return [plan_builtin_backbone(name, config.model) for name in names], reason


def _should_defer_backbone(
    config: Config, data: DataSummary, hardware: Hardware, python_objects: Sequence[str]
) -> bool:
    """Return whether the first backbone becomes an upgrade, so that MobileNet runs alone first."""
    is_default = config.preset != "best" and config.recipe.name == "auto" and not config.time_limit
    is_default &= not python_objects and not config.train.get_explicit_values()
    has_sufficient_labels = bool(data.schedule and data.schedule.has_sufficient_labels)
    return is_default and has_sufficient_labels and not hardware.gpu_count


def _select_resolution(config: Config, data: DataSummary) -> tuple[float, str]:
    """Return the side of the input in cells, if it were square."""
    if config.model.size:
        return config.model.size / CELL_SIZE, EXPLICIT
    preferred, required = data.resolution
    native = _MAX_ENLARGEMENT * math.sqrt(math.prod(data.frame_size)) / CELL_SIZE
    scale = _BEST_SCALE if is_best_requested(config) else 1
    if (limit := max(native, _SMALL_IMAGE_CELLS)) < max(preferred, required):
        return min(limit * scale, _MAX_CELLS), "about that of the images"
    if required > preferred:
        return min(required * scale, _MAX_CELLS), "the smallest regions would vanish in less"
    return preferred * scale, "enough for regions of this size" if required else "the default"


def _divide_into_cells(side: float, aspect_ratio: float, is_explicit: bool) -> tuple[Shape, Shape]:
    """Return the rows and columns of cells and of tiles. Each tile has an even number of both."""
    stretch = math.sqrt(min(max(aspect_ratio, 1 / _MAX_ASPECT_RATIO), _MAX_ASPECT_RATIO))
    side = side if is_explicit else max(side, _MIN_CELLS)
    lengths, counts = (side / stretch, side * stretch), [1, 1]
    while side**2 / math.prod(counts) > _MAX_TILE_CELLS:
        counts[lengths[0] / counts[0] < lengths[1] / counts[1]] += 1
    rows, columns = (2 * n * max(1, round(x / n / 2)) for x, n in zip(lengths, counts, strict=True))
    return (rows, columns), (counts[0], counts[1])


def _set_pyramid(
    backbone: BackbonePlan, task: type[DenseTask], grid: Shape, tiles: Shape
) -> BackbonePlan:
    """A transformer has one patch for each cell."""
    patch = backbone.checkpoint.size_step if backbone.checkpoint else 1
    pixels = min(patch, CELL_SIZE) if patch > 1 else CELL_SIZE
    shape = grid[0] * pixels, grid[1] * pixels
    if min(shape) < backbone.model.min_size:
        raise FinetuneError(
            f"an input of {shape[1]}x{shape[0]} is too small for {backbone.model.name}, which "
            f"needs {backbone.model.min_size} pixels each way. Set a larger model.size."
        )
    pyramid = Pyramid(shape, task.stride, tiles if patch > 1 else (1, 1))
    return replace(backbone, size=shape[0], pyramid=pyramid)


def _resolve_split(
    config: DataConfig, data: DataSummary, task: type[DenseTask]
) -> tuple[SplitRule, int]:
    """Return the split rule, and the approximate number of training images that it leaves."""
    data.check_split_fractions(config.val_fraction, config.test_fraction)
    val, test = config.val_fraction or 0, config.test_fraction or 0
    if config.fold is not None:
        rule, val = SplitRule(0, test, config.fold, config.folds), 1 / config.folds
    elif val or data.val_count:
        rule = SplitRule(val, test)
    elif task.stride:
        rule = SplitRule(val := 0.1 if test or data.test_count else 0.2, test)
    else:
        rule = SplitRule(0, test, out_of_fold=True)
    return rule, max(1, round(data.train_count * (1 - test - val)))


def _resolve_stages(
    config: Config,
    schedule: Schedule | None,
    backbone: BackbonePlan,
    cell_count: int,
    image_count: int,
    is_best: bool,
) -> tuple[Stage, ...]:
    """The `train` overrides apply to the last stage, except `views`, which all stages share."""
    if not schedule:
        return (Stage("memory_bank", solve=True),)
    overrides, recipe = config.train.get_explicit_values(), config.recipe.name
    has_tail = recipe in ("tail", "refine") or (is_best and recipe == "auto")
    has_tail = overrides.pop("freeze", "tail" if has_tail else "all") == "tail"
    views = schedule.view_count + 2 * is_best + config.augment.requires_fine_tuning
    if image_count > _MAX_IMAGES_FOR_VIEWS or config.augment == NO_AUGMENTATION:
        views = 1
    batch_size = max(2, min(_MAX_BATCH_SIZE, _BATCH_CELLS // cell_count))
    epochs = min(
        schedule.epoch_count * (2 + is_best) // 2, math.ceil(_MAX_STEPS * batch_size / image_count)
    )
    stages = [replace(_DECODER, epochs=epochs)]
    if has_tail:
        scale = backbone.model.lr_scale
        stages.append(
            replace(_TAIL, lr=_TAIL.lr * scale, head_lr_scale=_TAIL.head_lr_scale / scale)
        )
    views = max(1, overrides.pop("views", views))
    resolved = []
    for stage in stages:
        explicit = overrides if stage is stages[-1] else {}
        stage = replace(replace(stage, batch_size=batch_size), **explicit)
        resolved.append(adapt_to_data(stage, explicit, image_count, 1))
    return tuple(replace(s, views=min(views, max(r.epochs for r in resolved))) for s in resolved)


def _select_tail_precision(config: Config, hardware: Hardware, backbone: BackbonePlan) -> str:
    """float16 would need loss scaling, so a GPU trains in float32."""
    precision = hardware.resolve_precision(config.precision, bool(backbone.model.gain_in_16_bits))
    return "float32" if precision == "float16" else precision


def _describe_stages(stages: Sequence[Stage]) -> str:
    first = stages[0]
    if first.solve:
        return "each patch is compared with a sample of the normal patches"
    views = f"{first.views} cached view{'s' * (first.views > 1)} of each image"
    tail = f", then {stages[-1].epochs} with the first backbone's last blocks" if stages[1:] else ""
    return f"{first.epochs} epochs on {views}{tail}"
