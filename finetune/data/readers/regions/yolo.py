"""YOLO: a text file of normalized boxes or polygons for each image, and an optional data.yaml."""

import posixpath
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from finetune.data.index import SPLIT_NAMES, normalize_class_name
from finetune.data.readers.files.tree import get_parent, get_stem
from finetune.data.readers.formats.sheets import decode_text
from finetune.data.readers.layouts.annotations import detect_region_format
from finetune.data.readers.regions.class_names import read_class_names
from finetune.data.readers.regions.source import AnnotatedImage, Annotations, Region, RegionSource
from finetune.errors import FinetuneError, format_list

YAML_SUFFIXES = (".yaml", ".yml")


def read_yolo(source: RegionSource) -> Annotations | None:
    if source.selected_path and not source.list_files(*YAML_SUFFIXES):
        return None
    paths = (path for path in source.tree.other_paths if path.lower().endswith(".txt"))
    texts: dict[str, tuple[str, str]] = {}
    duplicates = []
    for path in paths:
        if image := source.find_image(path):
            duplicates += [(texts[image][0], path)] if image in texts else []
            texts[image] = path, source.read_text(path)
    config_path, config = _find_config(source)
    if not config and not any(detect_region_format(t) == "YOLO" for _, t in texts.values()):
        return None
    if duplicates:
        raise FinetuneError(
            "{} and {} are labels of the same image.\n".format(*duplicates[0])
            + "Exclude the ones that are not current with data.exclude=PATTERN."
        )
    if not texts:
        raise FinetuneError(
            f"{source.tree.root} has {config_path}, but no label file that matches an image.\n"
            "Expected labels/NAME.txt for images/NAME.jpg, in or below that directory."
        )
    names = config.get("names") if not source.config.classes else None
    names = dict(enumerate(names)) if isinstance(names, list) else names
    if not isinstance(names, dict):
        names = read_class_names(source).by_index
    names = {str(index): normalize_class_name(str(name)) for index, name in names.items()}
    splits = _read_splits(source, config_path, config)
    images = [
        AnnotatedImage(
            source.create_sample(image, splits.get(image)),
            [*_parse_labels(source.tree.get_name(path), text, names, "kpt_shape" in config)],
            is_normalized=True,
        )
        for image, (path, text) in texts.items()
    ]
    return source.add_backgrounds("YOLO labels", images, splits)


def find_dataset_root(path: Path) -> Path:
    """Return the directory of the file `path`, or the one that its YAML `path` names."""
    if path.suffix.lower() in YAML_SUFFIXES:
        root = _parse_config(str(path), decode_text(path.read_bytes())).get("path")
        if isinstance(root, str) and (path.parent / root).is_dir():
            return (path.parent / root).resolve()
    return path.parent


def _parse_config(name: str, text: str) -> dict[str, Any]:
    """Every scalar stays text, so that the classes `no` and `007` keep their names."""
    try:
        config = yaml.load(text, yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise FinetuneError(f"{name} is not valid YAML: {' '.join(str(error).split())}") from error
    return config if isinstance(config, dict) and "names" in config else {}


def _find_config(source: RegionSource) -> tuple[str, dict[str, Any]]:
    paths = source.list_files(*YAML_SUFFIXES)
    texts = {path: text for path in paths if "names" in (text := source.read_text(path))}
    configs = {p: c for p in texts if (c := _parse_config(source.tree.get_name(p), texts[p]))}
    if len({repr(config["names"]) for config in configs.values()}) > 1:
        raise FinetuneError(
            f"{source.tree.root} has several class lists: {format_list(configs, 3)}.\n"
            "Set data.path to one of them."
        )
    return next(iter(configs.items()), ("", {}))


def _read_splits(source: RegionSource, config_path: str, config: dict[str, Any]) -> dict[str, str]:
    """Map images to the first split that lists them. Paths are matched by their last components."""
    splits: dict[str, str] = {}
    base = get_parent(config_path)
    for split in ("train", "val", "test"):
        values = (value for key, value in config.items() if SPLIT_NAMES.get(key) == split and value)
        for entry in (
            e for value in values for e in (value if isinstance(value, list) else [value])
        ):
            names = [
                n for n in str(entry).replace("\\", "/").split("/") if n not in ("", ".", "..")
            ]
            tails = (posixpath.join(base, *names[start:]) for start in range(len(names)))
            images = next(filter(None, (_list_images(source, tail) for tail in tails)), [])
            # An entry that has only its last component left must not claim another split's images.
            others = [image for image in images if source.get_split(image) in (None, split)]
            splits = (
                dict.fromkeys(images if names[-1:] != ["images"] else others or images, split)
                | splits
            )
    return splits


def _list_images(source: RegionSource, path: str) -> list[str]:
    if path in source.tree.files and path.lower().endswith(".txt"):
        rows = (line.strip().replace("\\", "/") for line in source.read_text(path).splitlines())
        return [*filter(None, (source.find_image(row, [get_stem(row)]) for row in rows if row))]
    return [image for image in source.image_paths if image.startswith(f"{path}/")]


def _parse_labels(
    name: str, text: str, names: dict[str, str], has_keypoints: bool
) -> Iterator[Region]:
    for line_number, line in enumerate(text.splitlines(), 1):
        if not (cells := line.split()) or line.lstrip().startswith("#"):
            continue
        try:
            index, *values = (float(cell.replace(",", ".")) for cell in cells)
            if len(values) < 4 or not index.is_integer():
                raise ValueError
        except ValueError:
            raise FinetuneError(
                f'{name}, line {line_number}: "{line.strip()[:60]}" is not a YOLO label.\n'
                "Expected the class index, the center's x and y, the width and the height."
            ) from None
        if names and f"{index:.0f}" not in names:
            raise FinetuneError(
                f"{name}, line {line_number}: the class {index:.0f} has no name; there are "
                f"{len(names)}, counted from 0.\nCorrect the label, or add the name."
            )
        label = names.get(f"{index:.0f}", f"{index:.0f}")
        if len(values) < 6 or has_keypoints or len(values) % 2:
            x, y, width, height = values[:4]
            yield Region(label, (x - width / 2, y - height / 2, x + width / 2, y + height / 2))
        else:
            points = np.reshape(values, (-1, 2))
            yield Region(label, (*points.min(0), *points.max(0)), outline=[values])
