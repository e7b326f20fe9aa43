"""The JSON formats: COCO, with one file for each split, and LabelMe, with one for each image."""

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from finetune._internal.files import report_damage
from finetune.data.index import Sample, normalize_class_name
from finetune.data.linking import group_by_key
from finetune.data.readers.files.naming import parse_path_split, resolve_split
from finetune.data.readers.files.tree import get_parent, get_stem
from finetune.data.readers.layouts.annotations import detect_region_format, read_excerpt
from finetune.data.readers.regions.source import (
    IGNORED_NAME,
    AnnotatedImage,
    Annotations,
    Region,
    RegionSource,
)
from finetune.data.readers.tables.resolver import PathResolver, Reference
from finetune.data.targets import CROWD, OBJECT
from finetune.errors import format_list

_WITHOUT_AREA = ("point", "points", "line", "linestrip")


def read_coco(source: RegionSource) -> Annotations | None:
    """An image that several files list takes the annotations of the most specific file."""
    paths = _list_json_files(source, "COCO")
    paths.sort(
        key=lambda path: ("keypoints" in path, not parse_path_split(path), "trainval" in path)
    )
    resolver, skipped = PathResolver(source.tree), {}
    images: dict[str, AnnotatedImage] = {}
    for path in paths:
        name, split = source.tree.get_name(path), resolve_split(parse_path_split(path))
        with report_damage(name, "Expected COCO's JSON. Correct the file, or exclude it."):
            content = json.loads(source.read_text(path))
            if not isinstance(content, dict):  # a detector's results
                continue
            entries = [*_parse_coco(content)]
        references = [Reference(file_name, split, None) for file_name, *_ in entries]
        files = resolver.resolve_references(references, get_parent(path), split)
        for (file_name, regions, size), file in zip(entries, files, strict=True):
            if not file:
                skipped[f"{file_name} (in {path})"] = f"no such file in {source.tree.root}"
            elif file[0] not in images:
                image_split = source.get_split(source.tree.get_path(file[0]))
                sample = Sample(*file, split=split or image_split)
                images[file[0]] = AnnotatedImage(sample, regions, size)
    if not images and skipped:
        raise source.create_missing_images_error(paths, skipped)
    if not images:
        return None
    samples = [image.sample for image in images.values()]
    index = source.create_index(f"COCO annotations from {format_list(paths, 3)}", samples)
    return Annotations(replace(index, skipped=skipped), [*images.values()])


def _parse_coco(content: dict[str, Any]) -> Iterator[tuple[str, list[Region], list[float]]]:
    """Ids are compared as text, since some tools write them as text in only one of the lists."""
    names = {str(c["id"]): normalize_class_name(str(c["name"])) for c in content["categories"]}
    annotations = content["annotations"]
    by_image = group_by_key(annotations, (str(entry["image_id"]) for entry in annotations))

    def parse_region(entry: dict[str, Any]) -> Region:
        if (category := str(entry["category_id"])) not in names:
            raise ValueError(f"category_id {category} is not in its categories")
        outline, kind = entry.get("segmentation") or None, CROWD if entry.get("iscrowd") else OBJECT
        if isinstance(outline, list):
            outline = [[*map(float, polygon)] for polygon in outline if len(polygon) >= 6] or None
        if not entry.get("bbox") and isinstance(outline, list):
            return Region(names[category], _get_bounds(np.concatenate(outline)), kind, outline)
        x, y, width, height = map(float, entry.get("bbox") or [0] * 4)
        return Region(names[category], (x, y, x + width, y + height), kind, outline)

    for image in content["images"]:
        size = [float(image.get(key) or 0) for key in ("width", "height")]
        yield str(image["file_name"]), [*map(parse_region, by_image[str(image["id"])])], size


def read_labelme(source: RegionSource) -> Annotations | None:
    images, skipped, line_count = [], {}, 0
    for path in _list_json_files(source, "LabelMe"):
        name = source.tree.get_name(path)
        with report_damage(name, "Expected LabelMe's JSON. Correct the file, or remove it."):
            content = json.loads(source.read_text(path))
            shapes = [s for s in content["shapes"] if s.get("shape_type") not in _WITHOUT_AREA]
            regions = [*map(_parse_shape, shapes)]
            line_count += len(content["shapes"]) - len(shapes)
            size = [float(content.get(key) or 0) for key in ("imageWidth", "imageHeight")]
        stems = get_stem(path), get_stem(str(content.get("imagePath")).replace("\\", "/"))
        if image := source.find_image(path, stems):
            images.append(AnnotatedImage(source.create_sample(image), regions, size))
        elif not source.config.exclude:
            skipped[name] = "no image has its name"
    if not images:
        return None
    annotations = source.add_backgrounds("LabelMe annotations", images)
    if line_count:
        annotations.index.notes.append(
            f"{line_count:,} points and lines have no area, and are left out."
        )
    annotations.index.skipped.update(skipped)
    return annotations


def _parse_shape(shape: dict[str, Any]) -> Region:
    name, kind = normalize_class_name(str(shape["label"])), shape.get("shape_type") or "polygon"
    points = np.array(shape["points"], float).reshape(-1, 2)
    box_kind = CROWD if name == IGNORED_NAME else OBJECT
    if kind == "rectangle":
        return Region(name, _get_bounds(points), box_kind)
    if kind == "circle":
        angles, radius = np.linspace(0, 2 * np.pi, 48), np.linalg.norm(points[1] - points[0])
        points = points[0] + radius * np.column_stack([np.cos(angles), np.sin(angles)])
    elif kind != "polygon":
        raise ValueError(f'its "{name}" is a {kind}, not a polygon, a rectangle or a circle')
    return Region(name, _get_bounds(points), box_kind, [points.ravel().tolist()])


def _get_bounds(coordinates: np.ndarray) -> tuple[float, ...]:
    points = coordinates.reshape(-1, 2)
    return *points.min(0), *points.max(0)


def _list_json_files(source: RegionSource, format: str) -> list[str]:
    """Only the two ends of each file are read."""
    texts = ((p, read_excerpt(source.tree.files[p])[0]) for p in source.list_files(".json"))
    return [path for path, text in texts if detect_region_format(text) == format]
