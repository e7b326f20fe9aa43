"""The entry points: `read_source` for labeled data, and `find_images` for prediction."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image

from finetune._internal.console import log
from finetune.cache.shards import Cache
from finetune.config.schema import DataConfig
from finetune.data.dataset import check_skipped_fraction
from finetune.data.index import BOXES, LABELS, MASKS, Index, Sample
from finetune.data.readers.annotation_kinds import detect_annotation, read_annotation
from finetune.data.readers.arrays import (
    EncodedImage,
    create_samples,
    is_pair,
)
from finetune.data.readers.corrections import apply_corrections
from finetune.data.readers.files.archives import extract_inner_archives, is_archive
from finetune.data.readers.files.masks import find_masks
from finetune.data.readers.files.tree import Tree, is_image_file, walk_files
from finetune.data.readers.formats.by_suffix import PARQUET, open_table
from finetune.data.readers.groups import assign_groups
from finetune.data.readers.labeled import (
    open_image_table,
    open_tree,
)
from finetune.data.readers.layouts.selection import (
    EXPECTED_SOURCES,
)
from finetune.data.readers.tables.image_table import ImageTable
from finetune.data.readers.tables.resolver import PathResolver
from finetune.data.readers.tf_datasets import (
    is_tf_dataset,
    iterate_tf_images,
)
from finetune.data.readers.tfrecords import is_shard, read_shards
from finetune.errors import FinetuneError, format_list

Images = (
    str | os.PathLike[str] | np.ndarray | Image.Image | EncodedImage | IO[bytes] | Iterable[Any]
)
_VIDEO_SUFFIXES = (".avi", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".webm", ".wmv")


class NoImagesError(FinetuneError):
    """A directory, an archive or a glob pattern holds no image to predict."""


def read_source(
    config: DataConfig, cache: Cache, data: Any = None, annotation: str | None = LABELS
) -> Index:
    """Return the index of the in-memory `data`, or else of `config`'s source.

    data.corrections, data.exclude, data.layout=pooled and data.group are applied, in that order.
    `annotation` is the kind that the task needs. With None, image-level labels come first.
    """
    if annotation:
        index, tree = read_annotation(config, cache, data, annotation)
    else:
        index, tree = detect_annotation(config, cache, data)
    if not index.samples:
        check_skipped_fraction(index)
        raise FinetuneError(f"{index.origin} contains no images.\n{EXPECTED_SOURCES}")
    if config.corrections:
        directories = [tree.root, str(Path(tree.root).parent), str(Path(index.origin).parent)]
        index = apply_corrections(index, config.corrections, directories, cache.scratch)
        if index.annotation in (MASKS, BOXES) and any(index.corrections.values()):
            raise FinetuneError(
                f"{config.corrections} has labels, but with {index.annotation} it can only drop "
                "images.\nLeave its labels blank, and correct the annotation files."
            )
    if config.exclude:
        index = _drop_excluded(index, tree)
    if config.layout == "pooled":
        samples = [replace(s, split=None) if s.label else s for s in index.samples]
        index = replace(index, samples=samples, layout=f"{index.layout}; the splits are pooled")
    _validate_training_classes(index)
    return assign_groups(index, config.group)


def _drop_excluded(index: Index, tree: Tree) -> Index:
    samples = [s for s in index.samples if not tree.is_excluded(tree.get_path(s.name))]
    count = len(index.samples) - len(samples) or len(tree.files) - len(tree.included_paths)
    if not count or not samples:
        raise FinetuneError(
            f"data.exclude={tree.exclude} matches {'all' if count else 'nothing'} in "
            f"{index.origin}.\nGive a pattern such as '*/thumbs/*', or several joined by |."
        )
    layout = f"{index.layout}; data.exclude excludes {count:,} files"
    return replace(index, samples=samples, layout=layout)


def _validate_training_classes(index: Index) -> None:
    training = {s.label for s in index.samples if s.label and s.split in (None, "train")}
    missing = {sample.label for sample in index.samples if sample.label} - training
    if len(training) == 1 and missing and not index.free_text and index.annotation == LABELS:
        raise FinetuneError(
            f'the train split of {index.origin} has only the class "{format_list(training)}", as '
            f"anomaly detection datasets do, and lacks {format_list(sorted(missing), 4)}.\n"
            "Use task=anomaly or, to learn all classes, split again with data.layout=pooled."
        )


def find_images(
    images: Images, config: DataConfig, cache: Cache, skip_masks: bool = False
) -> Iterator[Sample]:
    """Lazily return unlabeled samples, from one image or from any source that training accepts.

    `skip_masks` leaves out the mask files of a directory or an archive, and so lists it first.
    """
    source: Any = Path(images).expanduser() if isinstance(images, str | os.PathLike) else images
    tree = Tree(str(Path.cwd()), config.exclude)
    if table := open_image_table(source, config, cache):
        samples, tree = table.iterate_unlabeled_samples(), table.resolver.tree
    elif is_tf_dataset(source):
        samples = create_samples(iterate_tf_images(source, config), cache.scratch)
    elif not isinstance(source, Path):
        samples = create_samples(source[0] if is_pair(source) else source, cache.scratch)
    elif source.is_file() and is_video(source.name):
        raise NoImagesError(f"{source} is a video. Use the predict command, or Run.predict_video.")
    elif source.is_file() and not is_archive(source.name) and not is_shard(source.name):
        samples = create_samples([source], cache.scratch)
    else:
        tree = open_tree(source, config, cache)
        files = _iterate_image_files(tree, skip_masks)
        for samples in (files, _iterate_packed_images(tree, config, cache, skip_masks)):
            if (first := next(samples, None)) is not None:
                return chain([first], samples)
        hint = " To predict its videos, add fps=1." if any(map(is_video, tree.files)) else ""
        raise NoImagesError(f"{source} contains no images.{hint}")
    return (sample for sample in samples if not tree.is_excluded(tree.get_path(sample.name)))


def is_video(name: str) -> bool:
    return name.lower().endswith(_VIDEO_SUFFIXES)


def find_videos(path: Path, config: DataConfig, cache: Cache) -> list[Sample]:
    """Return the video files of a directory, an archive or a glob pattern, or the file `path`."""
    tree = open_tree(path, config, cache)
    videos = filter(is_video, tree.included_paths)
    return [Sample(tree.get_name(video), tree.files[video]) for video in videos]


def _iterate_image_files(tree: Tree, skip_masks: bool) -> Iterator[Sample]:
    """Walk a directory incrementally, so that prediction starts before it is fully listed."""
    if masks := find_masks(tree) if skip_masks else set():
        log.info(f"Skipping {len(masks):,} masks, such as {tree.get_name(min(masks))}")
    for path in walk_files(tree.root) if tree.members is None else tree.members:
        file = tree.get_name(path) if tree.members is None else tree.members[path]
        if path not in masks and not tree.is_excluded(path) and is_image_file(path, file):
            yield Sample(tree.get_name(path), file)


def _iterate_packed_images(
    tree: Tree, config: DataConfig, cache: Cache, skip_masks: bool
) -> Iterator[Sample]:
    """Yield the images inside the archives, Parquet files and TFRecord shards of `tree`."""
    tree = extract_inner_archives(tree, cache)
    yield from _iterate_image_files(tree, skip_masks)
    for path in tree.other_paths:
        if path.lower().endswith(PARQUET):
            table = open_table(tree.get_name(path), tree.files[path], config, cache.scratch)
            image_table = ImageTable.from_table(table, PathResolver(tree), config)
            yield from image_table.iterate_unlabeled_samples()
    if shards := [*filter(is_shard, tree.other_paths)]:
        yield from read_shards(tree, shards, config, cache.scratch, labeled=False).samples
