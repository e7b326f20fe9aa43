"""Selection of the reader of a dense task, for files or for objects in memory."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from finetune.config.schema import DataConfig
from finetune.data.index import BOXES, MASKS, NORMAL_IMAGES, Index
from finetune.data.readers.arrays import create_samples, is_pair, read_arrays
from finetune.data.readers.regions.box_table import read_box_tables
from finetune.data.readers.regions.boxes import build_box_index
from finetune.data.readers.regions.class_names import ClassNames
from finetune.data.readers.regions.coco import read_coco, read_labelme
from finetune.data.readers.regions.masks import (
    attach_masks,
    pair_masks,
    rasterize_annotations,
    read_mask_files,
)
from finetune.data.readers.regions.normal import (
    is_normal_name,
    label_normal_samples,
    read_normal_images,
)
from finetune.data.readers.regions.source import AnnotatedImage, Annotations, Region, RegionSource
from finetune.data.readers.regions.voc import read_voc
from finetune.data.readers.regions.yolo import read_yolo
from finetune.errors import FinetuneError

_READERS = (read_coco, read_labelme, read_voc, read_yolo, read_box_tables)
_EXPECTED = {
    MASKS: "masks: a directory such as masks/ with the images' names, or COCO or LabelMe JSON",
    BOXES: "boxes: YOLO, COCO or Pascal VOC annotations, or a CSV with x_min,y_min,x_max,y_max",
}


def read_regions(source: RegionSource, annotation: str | None) -> Index | None:
    """Read the kind of `annotation`. Without one, read whichever the files have, if any."""
    if annotation == NORMAL_IMAGES:
        return read_normal_images(source)
    pairs = {} if annotation == BOXES or source.selected_path else pair_masks(source)
    if 2 * len(pairs) > len(source.image_paths):
        return read_mask_files(source, pairs)
    annotations = next(filter(None, (read(source) for read in _READERS)), None)
    if annotations and not (pairs and annotation == MASKS):
        outlines = [region.outline for image in annotations.images for region in image.regions]
        if annotation == MASKS and not any(outlines):
            raise FinetuneError(f"{source.tree.root} has boxes, but no masks. Use task=detection.")
        if annotation == MASKS or (annotation is None and _has_shapes(outlines)):
            return rasterize_annotations(annotations, source.config)
        return build_box_index(annotations, source.config)
    if pairs:
        return read_mask_files(source, pairs)
    if annotation:
        raise FinetuneError(f"{source.tree.root} has no {_EXPECTED[annotation]}.")
    names = (
        {Path(source.tree.root).name},
        {p.rpartition("/")[0].rpartition("/")[2] for p in source.image_paths},
    )
    is_normal = any(all(map(is_normal_name, directories)) for directories in names)
    return read_normal_images(source) if is_normal and source.image_paths else None


def _has_shapes(outlines: Sequence[Any]) -> bool:
    """Return whether most regions have a shape. Exports of boxes add their corners as polygons."""
    shapes = (isinstance(o, dict) or bool(o and len({*o[0][::2]}) > 2) for o in outlines)
    return 2 * sum(shapes) > len(outlines)


def read_region_arrays(data: Any, annotation: str, config: DataConfig, scratch: Path) -> Index:
    """Read `(images, masks)`, `(images, boxes)`, or normal images with or without labels."""
    if annotation == NORMAL_IMAGES and is_pair(data):
        return label_normal_samples(read_arrays(data[0], data[1], scratch), config.classes)
    index = Index("the given arrays", layout="no predefined splits")
    if annotation == NORMAL_IMAGES:
        return label_normal_samples(replace(index, samples=[*create_samples(data, scratch)]), None)
    if not isinstance(data, tuple | list) or len(data) != 2 or len(data[0]) != len(data[1]):
        raise FinetuneError(f"expected a path, or (images, {annotation}) of equal lengths.")
    samples = [*create_samples(data[0], scratch)]
    if annotation == MASKS:
        files = [[mask.source] for mask in create_samples([*data[1]], scratch)]
        names = ClassNames("data.classes", dict(enumerate(config.classes or ())), {})
        return attach_masks(replace(index, samples=samples), files, names, config)
    try:
        regions = [
            [Region(str(name), [*map(float, (x1, y1, x2, y2))]) for name, x1, y1, x2, y2 in rows]
            for rows in data[1]
        ]
    except (TypeError, ValueError) as error:
        raise FinetuneError(
            f"an image's boxes must be rows of (label, x_min, y_min, x_max, y_max): {error}."
        ) from error
    return build_box_index(
        Annotations(index, [*map(AnnotatedImage, samples, regions, strict=True)]), config
    )
