"""Reading the kind of annotation that a task needs, or finding which kind a source has."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from finetune.cache.shards import Cache
from finetune.config.schema import DataConfig
from finetune.data.index import BOXES, LABELS, NORMAL_IMAGES, Index
from finetune.data.readers.files.archives import extract_inner_archives, is_archive
from finetune.data.readers.files.tree import Tree
from finetune.data.readers.formats.frames import is_frame
from finetune.data.readers.labeled import is_demo, is_table_file, open_tree, read_labeled_index
from finetune.data.readers.layouts.selection import (
    UnlabeledError,
)
from finetune.data.readers.regions.box_table import has_box_columns
from finetune.data.readers.regions.normal import is_normal_name, label_normal_samples
from finetune.data.readers.regions.selection import read_region_arrays, read_regions
from finetune.data.readers.regions.source import RegionSource
from finetune.data.readers.regions.yolo import YAML_SUFFIXES, find_dataset_root
from finetune.errors import FinetuneError


def read_annotation(
    config: DataConfig, cache: Cache, data: Any, annotation: str
) -> tuple[Index, Tree]:
    if annotation == LABELS:
        return read_labeled_index(config, cache, data)
    if annotation == NORMAL_IMAGES and (data is None or is_frame(data)) and not is_demo(config):
        with suppress(UnlabeledError):
            index, tree = read_labeled_index(replace(config, classes=None), cache, data)
            # Directories are read again below, with their masks.
            is_named = "from file names" in index.layout and any(
                is_normal_name(s.label or "") for s in index.samples
            )
            if index.free_text or is_named or config.name or config.layout not in (None, "pooled"):
                return label_normal_samples(index, config.classes), tree
    if data is not None:
        tree = Tree(str(Path.cwd()), config.exclude)
        return read_region_arrays(data, annotation, config, cache.scratch), tree
    if not config.path:
        raise FinetuneError(f"this task needs {annotation}. Set data.path to them.")
    regions = _read_regions(config, cache, annotation)
    assert regions
    return regions


def detect_annotation(config: DataConfig, cache: Cache, data: Any) -> tuple[Index, Tree]:
    """Image-level labels win, unless they are those of boxes or of one normal class."""
    if data is not None or not config.path:
        return read_labeled_index(config, cache, data)
    path = Path(config.path)
    if path.is_file() and path.suffix.lower() in YAML_SUFFIXES:
        return _read_regions(config, cache, None) or read_annotation(config, cache, None, BOXES)
    try:
        index, tree = read_labeled_index(config, cache, None)
    except FinetuneError as error:
        may_have_regions = isinstance(error, UnlabeledError) or is_table_file(path)
        if may_have_regions and (regions := _read_regions(config, cache, None)):
            return regions
        raise
    if _has_several_boxes(index) and (regions := _read_regions(config, cache, None)):
        return regions
    training = {s.label for s in index.samples if s.label and s.split in (None, "train")}
    has_others = any(sample.label and sample.label not in training for sample in index.samples)
    is_normal = any(map(is_normal_name, training)) or (has_others and not index.free_text)
    if len(training) == 1 and is_normal and config.layout != "pooled":
        return read_annotation(config, cache, None, NORMAL_IMAGES)
    return index, tree


def _has_several_boxes(index: Index) -> bool:
    """Return whether a table of boxes repeats images. Their labels may be merged into lists."""
    if not has_box_columns(
        name for sample in index.samples[:1] for name in sample.attributes or ()
    ):
        return False
    is_repeated = len({sample.name for sample in index.samples}) < len(index.samples)
    return is_repeated or any((sample.label or "").startswith("[") for sample in index.samples)


def _read_regions(
    config: DataConfig, cache: Cache, annotation: str | None
) -> tuple[Index, Tree] | None:
    """An annotation file's images are in its directory or, if that has none, in the parent."""
    path, selected_path = Path(str(config.path)), None
    if path.is_file() and not is_archive(path.name):
        root = Path(config.images or find_dataset_root(path))
        tree = open_tree(root, config, cache, "data.images=")
        if not tree.image_paths and path.parent.name.lower().startswith(("anno", "label")):
            tree = Tree(str(root.parent), config.exclude)
        selected_path = tree.get_path(str(path)) if path.is_relative_to(tree.root) else path.name
        tree = replace(tree, members=tree.files | {selected_path: str(path)})
    else:
        tree = extract_inner_archives(open_tree(path, config, cache, "data.path="), cache)
    source = RegionSource(tree, config, cache.scratch, selected_path)
    index = read_regions(source, annotation)
    return (replace(index, origin=str(path)), tree) if index else None
