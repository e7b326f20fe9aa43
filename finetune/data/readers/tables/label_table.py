"""Conversion of tables with label columns to an `Index`."""

import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from finetune.config.schema import DataConfig
from finetune.data.index import SPLIT_NAMES, Index
from finetune.data.readers.cells import (
    Label,
    decode_flags,
    is_embedded_image,
    is_number,
    serialize_labels,
    to_text,
)
from finetune.data.readers.formats import label_studio
from finetune.data.readers.formats.table import Table
from finetune.data.readers.tables import columns
from finetune.data.readers.tables.image_table import ImageTable, reject_line_breaks
from finetune.errors import FinetuneError, format_list

_RATERS = {"annotator", "annotatorid", "rater", "reader", "worker", "workerid", "user", "userid"}
_IS_VALID = {"true": "val", "1": "val", "false": "train", "0": "train"}  # fastai's column


@dataclass(frozen=True, slots=True, eq=False)
class _Attributes(Mapping[str, str]):
    """A view of one row of shared columns, which takes far less memory than a dict for each row."""

    columns: dict[str, list[str]]
    row_index: int

    def __getitem__(self, name: str) -> str:
        return self.columns[name][self.row_index]

    def __iter__(self) -> Iterator[str]:
        return iter(self.columns)

    def __len__(self) -> int:
        return len(self.columns)


def read_label_table(source: ImageTable, config: DataConfig) -> Index:
    """Read the table at data.path. The split in its file name only guides the image search."""
    table, reserved = source.table, source.find_reserved_columns(config)
    detected = columns.find_label_columns(table, config.label_column, reserved)
    source.label_columns = detected or [columns.get_remaining_column(table, reserved)]
    [index] = read_label_tables([source], config)
    if index.skipped and not index.samples:
        raise FinetuneError(
            f"none of the images in {table.name} was found in {source.resolver.tree.root}: "
            f"{format_list(index.skipped, 3)}.\n"
            "Set their directory with data.images=DIR, or their column with data.image_column=NAME."
        )
    return index


def read_label_tables(sources: Sequence[ImageTable], config: DataConfig) -> list[Index]:
    """Read tables jointly, because one list of tags makes every label in all of them a list."""
    sources = [*map(_merge_tag_rows, sources)]
    labels = [label for s in sources for label in _read_labels(s.table, s.label_columns)]
    texts = iter(serialize_labels(labels))
    return [_build_index(s, [*islice(texts, len(s.table.rows))], config) for s in sources]


def _merge_tag_rows(source: ImageTable) -> ImageTable:
    """Merge each image's rows into one list of tags, if many images have several labels.

    A few such images are labeling errors, and rows from several raters are separate ratings.
    """
    table, column = source.table, source.label_columns[0]
    if len(source.label_columns) > 1 or not _RATERS.isdisjoint(table.header_keys):
        return source
    tags: dict[str, list[str]] = defaultdict(list)
    rows = []
    for line, cells in table.rows:
        path, tag = cells[source.image_column], cells[column]
        if not isinstance(path, str) or not isinstance(tag, str) or is_number(tag):
            return source
        if path not in tags:
            rows.append((line, [*cells[:column], tags[path], *cells[column + 1 :]]))
        tags[path] += [tag] if tag and tag not in tags[path] else []
    if sum(len(image_tags) > 1 for image_tags in tags.values()) < max(3, len(tags) / 10):
        return source
    return replace(source, table=replace(table, rows=rows))


def _build_index(source: ImageTable, labels: list[str | None], config: DataConfig) -> Index:
    table, tree = source.table, source.resolver.tree
    split_column = columns.find_split_column(table, config)
    group_column = columns.find_group_column(table, config.group)
    attributes = {
        name: ["" if is_embedded_image(c) else sys.intern(to_text(c)) for c in table.get_column(i)]
        for i, name in enumerate(table.header)
        if name and i not in (source.image_column, split_column, *source.label_columns)
    }
    unannotated = label_studio.find_unannotated_rows(table)
    samples, skipped = [], {}
    resolved = source.resolve_samples(labels, read_splits(table, split_column))
    for index, (sample, exists) in enumerate(resolved):
        if not exists:
            if not tree.is_excluded(path := tree.get_path(sample.name)):
                skipped[f"{path} (row {sample.row})"] = f"no such file in {tree.root}"
            continue
        if index in unannotated and not (config.label_column and sample.label):
            sample = replace(sample, label=None, row=None)  # a blank row would mean "no tags"
        group = "" if group_column is None else to_text(table.rows[index][1][group_column])
        group = Path(sample.name).parent.name if config.group == "folder" else group
        view = _Attributes(attributes, index) if attributes else None
        samples.append(replace(sample, group=group or None, attributes=view))
    names = [table.header[column] for column in source.label_columns]
    origin = f'"{names[0]}"' if len(names) == 1 else f"the 0/1 columns {format_list(names, 4)}"
    layout = f'images from the column "{table.header[source.image_column]}", labels from {origin}'
    if split_column is not None:
        layout += f', splits from "{table.header[split_column]}"'
    classes = [*map(to_text, table.classes.get(names[0], ()))]
    are_classes = bool(classes) and {None, *classes}.issuperset(labels)
    return Index(table.name, samples, classes or None, not are_classes, layout, skipped)


def _read_labels(table: Table, label_columns: Sequence[int]) -> list[Label]:
    if len(label_columns) > 1:
        names = [to_text(table.header[column]) for column in label_columns]
        rows = [[cells[column] for column in label_columns] for _, cells in table.rows]
        return decode_flags(table.name, names, rows)
    [column] = label_columns
    cells = table.get_column(column)
    if classes := dict(enumerate(table.classes.get(table.header[column], ()))):  # -1: unlabeled
        cells = [[*map(classes.get, c)] if isinstance(c, list) else classes.get(c) for c in cells]
    labels = label_studio.decode_labels(table, column, cells)
    reject_line_breaks(table, labels)
    return labels


def read_splits(table: Table, column: int | None) -> list[str | None]:
    if column is None:
        return [None] * len(table.rows)
    names = _IS_VALID if table.header_keys[column] == "isvalid" else SPLIT_NAMES
    values = [*map(to_text, table.get_column(column))]
    for (line, _), value in zip(table.rows, values, strict=True):
        if value and value.lower() not in names:
            raise FinetuneError(
                f'{table.name}, row {line}: "{value}" is not a split.\n'
                f"Use {format_list(names, 12)}, or a blank."
            )
    return [names.get(value.lower()) for value in values]
