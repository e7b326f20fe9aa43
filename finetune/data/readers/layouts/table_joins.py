"""Joins of the tables in a dataset directory: their labels, splits and attributes."""

import re
from collections import ChainMap, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NoReturn

from finetune.config.schema import DataConfig
from finetune.data.index import SPLITS, Index, Sample
from finetune.data.readers.files import naming
from finetune.data.readers.files.tree import Tree, get_stem
from finetune.data.readers.layouts.annotations import Annotation
from finetune.data.readers.layouts.splits import Split
from finetune.data.readers.layouts.table_discovery import drop_absent_columns
from finetune.data.readers.tables.image_table import ImageTable
from finetune.data.readers.tables.label_table import read_label_tables
from finetune.errors import FinetuneError, format_list

_LIST_WORDS = re.compile(r"list|labels|ids|files|split", re.I)


def read_table_labels(
    tree: Tree, tables: Sequence[ImageTable], splits: Sequence[Split], config: DataConfig
) -> Index | None:
    """Return the samples that the tables label, or None if no table has a label column."""
    for table in tables:
        # Boxes, and rows of several numbers without a header, are reported as unused annotations.
        if table.error and table.table.has_header and not table.region_format:
            raise table.error
    if not (labeled := [table for table in tables if table.label_columns]):
        return None
    # A column that some table has is merged later. read_label_tables rejects one that none has.
    names = filter(None, (config.split_column, config.group))
    if all(any(t.get_column_index(name) is not None for t in tables) for name in names):
        config = drop_absent_columns(labeled, config)
    indexes, paths = read_label_tables(labeled, config), [table.path for table in labeled]
    directory_splits = {
        tree.get_name(path): naming.resolve_split(name)
        for name, root in splits
        for path in (root.walk_images() if name else ())
    }
    # A single test.csv holds all the labels, so it is not a split.
    are_splits = len({table.split for table in labeled}) > 1
    samples, skipped = list[Sample](), dict[str, str]()
    seen: dict[str, tuple[str, Sample]] = {}
    for table, index in zip(labeled, indexes, strict=True):
        skipped |= {f"{table.path}: {name}": reason for name, reason in index.skipped.items()}
        split = table.split if are_splits else None
        for row in index.samples:
            sample = replace(row, split=row.split or split or directory_splits.get(row.name))
            first_path, first = seen.setdefault(sample.name, (table.path, sample))
            if first_path != table.path and first.label != sample.label:
                _reject_tables(tree, f"give {row.name} different labels", [first_path, table.path])
            if first_path == table.path or (split and first.split != sample.split):
                samples.append(sample)
    if len(samples) - len(seen) > len(seen) / 4 and len(labeled) > 1:
        _reject_tables(tree, "list many of the same images", paths)
    split_lists = [table for table in tables if table.split and not table.label_columns]
    listed = {name: table.split for table in split_lists for name in table.row_by_name}
    for name, split in (listed | directory_splits).items():
        if split != "train" and name not in seen and (path := tree.get_path(name)) in tree.files:
            samples.append(tree.create_sample(path, None, split))
    present = {sample.split for sample in samples if sample.label}
    summary = naming.format_splits(split for split in SPLITS if split in present)
    layout = f"{summary}; {format_list(paths, 3)}: {indexes[0].layout}"
    return replace(indexes[0], origin=tree.root, samples=samples, layout=layout, skipped=skipped)


def _reject_tables(tree: Tree, reason: str, paths: Sequence[str]) -> NoReturn:
    raise FinetuneError(
        f"in {tree.root}, the tables {format_list(paths, 4)} {reason}.\n"
        "Set data.path to one of them, or exclude the others with data.exclude=PATTERN."
    )


def merge_splits(
    index: Index, tables: list[ImageTable], label_tables: list[ImageTable], config: DataConfig
) -> tuple[Index, list[Annotation]]:
    """Apply split columns and lists such as test.txt, or return them as unused annotations.

    `label_tables` gave the samples of `index`, together with their splits.
    """
    if len(label_tables) == len(tables):
        return index, []
    current = {sample.name: sample.split for sample in index.samples}
    has_several_lists = len({table.split for table in tables} - {None}) > 1
    splits: dict[str, str] = {}
    paths, is_usable = [], True
    for table in tables:
        split, stem = table.split, get_stem(table.path)
        if table.split_column is not None:
            is_usable &= bool(table.row_splits)
            rows = table.resolve_rows() if table.row_splits else []  # folds repeat each image
            pairs = [(name, table.row_splits[row]) for name, row in rows]
            leaked = [n for n, new in pairs if new == "train" and current.get(n) in ("val", "test")]
            if leaked and config.layout is None:
                raise FinetuneError(
                    f"{table.path} puts {leaked[0]} in the train split, but it is held out.\n"
                    f"Choose with data.path={table.table.name} or data.exclude={table.path}."
                )
        elif split and has_several_lists:
            pairs = [(name, split) for name in table.row_by_name]
        elif split and naming.parse_split(stem) and table not in label_tables:
            pairs = [(n, split) for n in table.row_by_name if current.get(n, split) != split]
            if not pairs or len(table.row_by_name) > 0.95 * len(current):
                continue
            # A single list must name the held-out images. test_errors.csv is no such list.
            is_usable &= split != "train" and naming.is_split_name(_LIST_WORDS.sub("", stem))
        else:
            continue
        paths.append(table.path)
        is_usable &= all(splits.setdefault(name, value) == value for name, value in pairs if value)
    if not is_usable:
        reason = "splits that overlap, are incomplete or have unknown codes"
        return index, [Annotation(paths, reason, may_hold_splits=True)]
    # A table may hold out training images, but never moves a held-out image into training.
    moved = {n: new for n, new in splits.items() if current.get(n, new) in {None, "train"} - {new}}
    if not moved:
        return index, []
    samples = [replace(s, split=moved[s.name]) if s.name in moved else s for s in index.samples]
    layout = f"splits from {format_list(paths, 3)}; {index.layout.partition('; ')[2]}"
    return replace(index, samples=samples, layout=layout), []


def merge_attributes(index: Index, tables: Sequence[ImageTable], config: DataConfig) -> Index:
    """Add the other columns of `tables` to the attributes, and read data.group's column."""
    attributes: dict[str, dict[str, str]] = defaultdict(dict)
    groups: dict[str, str] = {}
    for source in tables:
        for column in source.other_columns:
            if config.group != "folder" and column == source.get_column_index(config.group):
                groups |= source.get_cells_by_name(column)
            is_label = column in source.label_columns and config.layout != "classes"
            if source.table.has_header and (header := source.table.header[column]) and not is_label:
                for name, value in source.get_cells_by_name(column).items():
                    if value:
                        attributes[name][header] = value
    if not attributes and not groups:
        return index

    def merge_sample(sample: Sample) -> Sample:
        added, existing = attributes.get(sample.name), sample.attributes
        merged = ChainMap(added, existing) if added and existing else added or existing  # type: ignore[arg-type]
        group = sample.group or groups.get(sample.name) or None
        return replace(sample, attributes=merged, group=group)

    paths = [table.path for table in tables if table.other_columns and not table.region_format]
    paths = [path for path in paths if path not in index.layout]
    layout = f"{index.layout}; attributes from {format_list(paths, 3)}" if paths else index.layout
    return replace(index, samples=[*map(merge_sample, index.samples)], layout=layout)
