"""What `inspect` shows of a dataset."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from finetune._internal.console import format_table
from finetune._internal.files import write_output
from finetune.config.schema import NO_AUGMENTATION, AugmentConfig
from finetune.data.augmentation import draw_uniforms, mix_batch, plan_mixing
from finetune.data.dataset import Dataset
from finetune.data.index import SPLITS, get_targets
from finetune.data.pipeline import BatchSchedule, ImageLoader
from finetune.tasks import Task
from finetune.tasks.dense import DenseTask

_COLUMN_COUNT, _TILE_SIZE = 8, 160
_MAX_EXAMPLES, _MAX_ROWS = 3, 12
_MAX_DENSE_IMAGES, _DENSE_TILE_WIDTH = 12, 400


def format_inventory(task: Task, dataset: Dataset) -> str:
    """Return the dataset's problems, then its label counts by split, in at most one screen."""
    duplicates: dict[bool, list[str]] = {True: [], False: []}
    conflicting = {group[0] for group in dataset.conflicts}
    for group in dataset.duplicates:
        listed = " = ".join(f"{s.name} ({s.target}, {s.split})" for s in group[:3])
        duplicates[group[0] in conflicting].append(listed)
    problems = {
        "conflicting labels": duplicates[True],
        "skipped": [f"{name}: {reason}" for name, reason in sorted(dataset.index.skipped.items())],
        "not a labelled image": dataset.index.ignored,
        "duplicates": duplicates[False],
    }
    lines = []
    for kind, items in problems.items():
        lines += [f"{kind}: {item}" for item in items[:_MAX_EXAMPLES]]
        if len(items) > _MAX_EXAMPLES:
            lines.append(f"{kind}: {len(items) - _MAX_EXAMPLES:,} more")
    splits = [getattr(dataset, name) for name in SPLITS]
    counts = [task.count_targets(get_targets(split)) for split in splits]
    rows: list[tuple[Any, ...]] = [(name, *(count[name] for count in counts)) for name in counts[0]]
    if len(rows) > _MAX_ROWS:
        rows.sort(key=lambda row: sum(row[1:]))
        rows[_MAX_ROWS - 3 : -2] = [(f"({len(rows) - _MAX_ROWS + 1:,} more)", "", "", "")]
    table = format_table(
        [("label", *SPLITS), *rows, ("all images" if task.is_dense else "all", *map(len, splits))]
    )
    return "\n".join([*lines, table])


def draw_batch(task: Task, dataset: Dataset, augment: AugmentConfig | None, path: Path) -> None:
    """Save a contact sheet of one training batch, augmented as in training."""
    if isinstance(task, DenseTask):
        sheet = _draw_targets(task, dataset)
    else:
        sheet = _draw_labels(dataset, augment)
    with write_output(path) as temporary_path:
        sheet.save(temporary_path)


def _draw_targets(task: DenseTask, dataset: Dataset) -> Image.Image:
    """Draw masks or boxes over the images, as the model receives them."""
    samples, (height, width) = (
        dataset.train[:_MAX_DENSE_IMAGES],
        dataset.image_cache.decoder.geometry.shape,
    )
    size = _DENSE_TILE_WIDTH, max(1, _DENSE_TILE_WIDTH * height // width)
    sheet = Image.new("RGB", (4 * size[0], -(-len(samples) // 4) * size[1]), "white")
    pairs = zip(dataset.image_cache.read_scaled(samples), get_targets(samples), strict=True)
    for index, (pixels, target) in enumerate(pairs):
        image = task.draw_target(Image.fromarray(pixels).resize((size[0] - 2, size[1] - 2)), target)
        sheet.paste(image, (index % 4 * size[0], index // 4 * size[1]))
    return sheet


def _draw_labels(dataset: Dataset, augment: AugmentConfig | None) -> Image.Image:
    augment, count = augment or NO_AUGMENTATION, len(dataset.train)
    loader = ImageLoader(dataset.image_cache, augment, dataset.image_cache.decoder.geometry.size)
    samples = [dataset.train[row] for row in BatchSchedule(count, min(32, count), 0).get_indices(0)]
    images = loader.load(samples, 0)
    if augment.mixup or augment.cutmix:
        mixing = plan_mixing(draw_uniforms(samples, 0, 0), augment)
        mixed, _ = mix_batch(images.astype(np.float32), np.zeros((len(images), 1)), mixing)
        images = mixed.round().astype(np.uint8)
    row_count = -(-len(images) // _COLUMN_COUNT)
    sheet = Image.new("RGB", (_COLUMN_COUNT * _TILE_SIZE, row_count * _TILE_SIZE), "white")
    draw = ImageDraw.Draw(sheet)
    for index, (image, sample) in enumerate(zip(images, samples, strict=True)):
        left, top = index % _COLUMN_COUNT * _TILE_SIZE, index // _COLUMN_COUNT * _TILE_SIZE
        sheet.paste(Image.fromarray(image).resize((_TILE_SIZE - 2, _TILE_SIZE - 2)), (left, top))
        name = ascii(str(sample.target))[1:-1][:22]
        draw.text((left + 4, top + 2), name, font_size=14, stroke_width=2, stroke_fill="black")
    return sheet
