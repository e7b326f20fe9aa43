"""Discovery of the tables in a dataset directory, and of their label and split columns."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import filterfalse
from pathlib import Path
from typing import Any

from finetune.config.schema import DataConfig
from finetune.data.index import SPLIT_NAMES, SPLITS
from finetune.data.readers.cells import are_flags, is_embedded_image, to_flag_text, to_text
from finetune.data.readers.files.naming import parse_path_split, parse_splits, resolve_split
from finetune.data.readers.files.tree import Tree, get_parent, get_stem, read_prefix
from finetune.data.readers.formats.by_suffix import JSON, PARQUET, TEXT, is_table, open_table
from finetune.data.readers.formats.sheets import read_text
from finetune.data.readers.formats.table import LABEL_HEADERS, Table, normalize_header
from finetune.data.readers.layouts import annotations
from finetune.data.readers.layouts.annotations import SCAN_BYTES, Annotation, Coverage
from finetune.data.readers.layouts.table_keys import Keys, index_directories, resolve_keys
from finetune.data.readers.tables.columns import find_label_columns, find_split_column
from finetune.data.readers.tables.image_table import ImageTable
from finetune.data.readers.tables.resolver import PathResolver
from finetune.errors import FinetuneError

_CONVENTIONAL = re.compile(r"metadata|_classes|labels?|(train|val|test)\w*", re.I)
_MAX_TABLES_PER_DEPTH = 50  # more are notes on single images or classes
_SPLIT_FLAGS = {
    "isvalid": ("train", "val"),
    "istest": ("train", "test"),
    "istrain": ("test", "train"),
}


def find_tables(
    tree: Tree, paths: Sequence[str], coverage: Coverage, config: DataConfig, scratch: Path
) -> tuple[list[ImageTable], dict[str, FinetuneError | OSError | None]]:
    """Return the tables among `paths` that refer to images, and the other paths.

    Each other path maps to its error if it is named like a label table and cannot be read.
    """
    table_paths = [*filter(is_table, paths)]
    depths = Counter(path.count("/") for path in table_paths)
    stem_splits = parse_splits(map(get_stem, filterfalse(annotations.is_split_file_name, paths)))
    has_val = any(stem_splits.get(get_stem(path)) == "val" for path in table_paths)
    resolver, tables, indirect = PathResolver(tree), [], {}
    others: dict[str, FinetuneError | OSError | None] = dict.fromkeys(paths)

    def bind_images(path: str, table: Table, directory: str) -> ImageTable | None:
        source = ImageTable.from_table(table, resolver, config, directory)
        split = stem_splits.get(get_stem(path)) or parse_path_split(get_parent(path))
        source.path, source.split = path, resolve_split(split)
        if not _has_image_references(source):
            return None
        text = str(table.header)
        if not source.table.has_header or path.lower().endswith(JSON):
            text = annotations.read_excerpt(tree.files[path])[0][:4096]
        return replace(source, region_format=annotations.detect_region_format(text))

    for path in table_paths:
        if has_val and "trainval" in normalize_header(get_stem(path)):
            del others[path]  # it repeats the train and val lists
            continue
        is_conventional = _CONVENTIONAL.fullmatch(get_stem(path)) or path.lower().endswith(PARQUET)
        if depths[path.count("/")] >= _MAX_TABLES_PER_DEPTH and not is_conventional:
            continue
        name, file, directory = tree.get_name(path), tree.files[path], get_parent(path)
        head = read_prefix(file, SCAN_BYTES) if path.lower().endswith(TEXT) else b""
        if annotations.is_credit_list(head.decode(errors="replace")):
            continue
        try:
            # A large table is read to its end only if its start has a row for each of many keys.
            if len(head) == SCAN_BYTES and not is_conventional:
                start = read_text(name, head.rpartition(b"\n")[0], config)
                if not _has_unique_column(start) and not bind_images(path, start, directory):
                    continue
            indirect[path] = table = open_table(name, file, config, scratch)
            if "confidence" in table.header:  # finetune's predictions
                del others[path], indirect[path]
            elif source := bind_images(path, table, directory):
                tables.append(source)
                del others[path], indirect[path]
        except (FinetuneError, OSError) as error:
            if is_conventional and not path.lower().endswith(".json"):
                others[path] = error
    # The remaining tables may refer to images by another table's ids, or by directory.
    all_keys = [*map(_index_ids, tables), index_directories(tree.image_paths)] if indirect else []
    for path in filterfalse(annotations.is_class_list, indirect):
        for table in filter(None, (resolve_keys(indirect[path], k) for k in all_keys if k)):
            with suppress(FinetuneError):
                source = bind_images(path, table, "")
                is_split_list = source and source.split and len(table.header) < 3
                if source and (is_split_list or coverage.covers_table(source)):
                    tables.append(source)
                    del others[path]
                    break
    tables.sort(key=lambda source: (source.split != "train", source.split is not None))
    for index, source in enumerate(tables):
        _assign_columns(source, next((t for t in tables[:index] if t.label_columns), None), config)
    return tables, others


def describe_table(source: ImageTable) -> Annotation:
    """Return the annotation that reports a table whose labels are not used."""
    values = map(source.table.collect_flag_texts, source.other_columns)
    flag_count = sum({"1"} < column <= {"0", "1", "-1", ""} for column in values)
    is_label_file = not source.table.has_header or annotations.is_label_file_name(source.path)
    has_labels = bool(source.label_columns) or flag_count > 1
    has_labels |= is_label_file and not source.region_format
    return Annotation([source.path], source.region_format or "table", has_labels)


def _has_image_references(source: ImageTable) -> bool:
    table, resolver = source.table, source.resolver
    sample = [cells[source.image_column] for cells in table.sample_rows()]
    match_count = sum(
        is_embedded_image(cell) or bool(resolver.find_candidate(to_text(cell), source.directory))
        for cell in sample
    )
    if table.has_header:
        return 4 * match_count > len(sample)
    # `0 cat` and `1 dog` name the classes, even beside 0.jpg and 1.jpg.
    is_short = not source.split and 2 * len(table.rows) < len(resolver.tree.image_paths)
    are_class_ids = is_short and all(to_text(cell).isdecimal() for cell in sample)
    return 2 * match_count > len(sample) and not are_class_ids


def _has_unique_column(table: Table) -> bool:
    columns = map(table.get_column, range(min(2, len(table.header))))
    return any(len(set(cells)) == len(cells) for cells in columns)


def _index_ids(source: ImageTable) -> Keys:
    """Return the ids that a table such as CUB's images.txt gives the images in its first column."""
    if source.image_column == 0 or not _has_unique_column(source.table):
        return {}
    ids = source.get_cells_by_name(0)
    keys = {key: [source.resolver.tree.get_path(name)] for name, key in ids.items()}
    return keys if len(keys) == len(ids) else {}


def _assign_columns(source: ImageTable, primary: ImageTable | None, config: DataConfig) -> None:
    """Set the split and label columns of `source`. `primary` is the first table with labels."""
    table, config = source.table, drop_absent_columns([source], config)
    expected = set(map(normalize_header, re.split("[,|]", config.label_column or ""))) - {""}
    # A competition's test.csv may have other columns, such as an age, which are not labels.
    if primary and table.has_header and primary.table.has_header:
        expected = {primary.table.header_keys[column] for column in primary.label_columns}
        expected |= set() if config.label_column else LABEL_HEADERS
    try:
        source.split_column = find_split_column(table, config)
        if source.split_column is None and not config.label_column and _has_split_codes(source):
            source.split_column = source.other_columns[0]
        elif not expected or not expected.isdisjoint(table.header_keys):
            reserved = source.find_reserved_columns(config)
            source.label_columns = find_label_columns(table, config.label_column, reserved)
    except FinetuneError as error:
        source.error = error
    if source.split_column is not None:
        source.row_splits = _parse_split_codes(source.path, table, source.split_column)
    if source.region_format and any(_is_nested(table.rows[0][1][i]) for i in source.label_columns):
        source.label_columns = ()
    vars(source).pop("row_by_name", None)  # labels and splits disambiguate equal file names


def drop_absent_columns(tables: Sequence[ImageTable], config: DataConfig) -> DataConfig:
    """Unset data.group and data.split_column where they name a column that one table lacks."""
    for key, name in (("group", config.group), ("split_column", config.split_column)):
        if name != "folder" and any(table.get_column_index(name) is None for table in tables):
            config = replace(config, **{key: None})  # type: ignore[arg-type]
    return config


def _has_split_codes(source: ImageTable) -> bool:
    """Return whether the only other column holds numbers or flags, and is named as a split."""
    table, others = source.table, source.other_columns
    if len(others) != 1 or (header := table.header_keys[others[0]]) in LABEL_HEADERS:
        return False
    values = table.collect_flag_texts(others[0])
    is_named = annotations.is_split_file_name(source.path) or header.startswith(tuple(_SPLIT_FLAGS))
    return is_named and (are_flags(values) or all(map(str.isdecimal, values)))


def _is_nested(cell: Any) -> bool:
    """Return True for a JSON object, or a list of them, that is not Label Studio's `choices`."""
    first = cell[0] if isinstance(cell, list) and cell else cell
    return isinstance(first, dict) and "choices" not in first


def _parse_split_codes(path: str, table: Table, column: int) -> list[str | None]:
    """Return each row's split, or an empty list if the meaning of the values is uncertain."""
    values, header = [*map(to_flag_text, table.get_column(column))], table.header_keys[column]
    counts = Counter(filter(None, values))
    order: Sequence[str] = next((v for k, v in _SPLIT_FLAGS.items() if header.startswith(k)), ())
    if not order and counts.keys() == {"0", "1", "2"} and counts["0"] == max(counts.values()):
        order = SPLITS  # CelebA's convention
    elif not order and get_stem(path) == "train_test_split" and counts["1"] >= counts["0"]:
        order = ("test", "train")  # CUB's convention
    names = SPLIT_NAMES | {str(code): split for code, split in enumerate(order)}
    names |= dict(zip(("false", "true"), order, strict=False))
    return [*map(names.get, values)] if counts.keys() <= names.keys() else []
