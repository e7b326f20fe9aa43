"""Finding a table's image, label, split and group columns."""

import re
from collections.abc import Callable, Sequence, Set
from pathlib import PurePath
from typing import Any, NoReturn

from finetune.config.schema import DataConfig
from finetune.data.index import NO_GROUPS, SPLIT_NAMES
from finetune.data.readers.cells import (
    TRUE_FLAGS,
    are_flags,
    is_embedded_image,
    is_number,
    to_flag_text,
    to_text,
)
from finetune.data.readers.files.tree import IMAGE_SUFFIXES
from finetune.data.readers.formats import label_studio
from finetune.data.readers.formats.table import (
    COLUMN_NAMES,
    IMAGE_HEADERS,
    LABEL_HEADERS,
    Table,
    normalize_header,
)
from finetune.errors import FinetuneError, format_list

_LABELS = {"label", "class", "target", "diagnosis"}
_QUANTITIES = {"value", "score", "age", "count", "rating", "grade", "level", "weight", "price"}
# Row identifiers and metadata are the label only as a last resort.
_IDENTIFIERS = re.compile(
    r"|index|idx|unnamed\d*|indexlevel\d*|(annotation|user|task)?id|k?fold|annotator"
)
_METADATA = re.compile(
    r"(patient|subject|lesion)(id)?|leadtime|(created|updated)(at)?|date|time(stamp)?|agreement"
    r"|width|height|size|format|url|md5|sha\d*|hash|digest|mask(path|file)?|site|camera"
    r"|source|licen[sc]e|author|photographer|credit|notes?|comments?|caption|text"
)
_X_COORDINATE = re.compile(r"\bx\s*$", re.I)  # the `y` that follows it is not a label
_SAMPLE_ROWS = 24


def is_image_path(cell: Any) -> bool:
    return isinstance(cell, str | PurePath) and str(cell).lower().endswith(IMAGE_SUFFIXES)


def find_column(table: Table, role: str, explicit: str | None) -> int | None:
    """Return the column called `explicit`, or else the one with a conventional name for `role`."""
    setting = "data.group" if role == "group" else f"data.{role}_column"
    for names in [{normalize_header(explicit)}] if explicit else map(str.split, COLUMN_NAMES[role]):
        matches = [column for column, key in enumerate(table.header_keys) if key in names]
        matches = [column for column in matches if table.header[column] == explicit] or matches
        if len(matches) > 1:
            raise FinetuneError(
                f"{table.name} has several {role} columns: {_format_headers(table, matches)}.\n"
                f"Choose one with {setting}=NAME."
            )
        if matches:
            return matches[0]
    if explicit:
        raise _build_missing_error(table, f'column "{explicit}"', setting)
    return None


def find_image_column(table: Table, explicit: str | None, resolve: Callable[[str], object]) -> int:
    """Find the image column by its name, or else by the files that `resolve` maps its cells to."""
    if not table.rows or not table.header:
        header = format_list(table.header)
        raise FinetuneError(f"{table.name} has no rows below its header: {header}.")
    if explicit:
        return find_column(table, "image", explicit) or 0
    keys, sample = table.header_keys, table.sample_rows(_SAMPLE_ROWS)
    columns = range(len(keys))
    embedded = [i for i in columns if any(is_embedded_image(cells[i]) for cells in sample)]
    tiers = map(str.split, COLUMN_NAMES["image"])
    matches = ([i for i in embedded or columns if keys[i] in names] for names in tiers)
    by_name = next(filter(None, matches), embedded)
    if len(by_name) == 1 and keys[by_name[0]] not in ("id", "name"):
        return by_name[0]
    paths = [i for i in columns if any(is_image_path(cells[i]) for cells in sample)]
    if not by_name and len(paths) == 1:
        return paths[0]
    files = [{resolve(to_text(cells[i])) for cells in sample} - {None} for i in columns]
    # A column of row indices names 1.jpg and 2.jpg too, so ties go to the conventional name.
    best = max(columns, key=lambda i: (len(files[i]), i in by_name, bool(table.header[i])))
    is_tied = any(len(files[i]) == len(files[best]) and files[i] != files[best] for i in by_name)
    if not embedded and not is_tied and 2 * len(files[best]) > len(sample):
        return best
    if (column := find_column(table, "image", None)) is not None or not table.has_header:
        return best if column is None else column
    raise _build_missing_error(table, "recognized image column", "data.image_column")


def find_split_column(table: Table, config: DataConfig) -> int | None:
    """Find the split column by its name, or else by cells that are all split names."""
    if (column := find_column(table, "split", config.split_column)) is not None:
        return column
    for column, key in enumerate(table.header_keys):
        if key not in (*LABEL_HEADERS, normalize_header(config.label_column or "label")):
            values = {c.lower() for c in table.get_column(column) if isinstance(c, str) and c}
            if len(values) > 1 and values <= SPLIT_NAMES.keys():
                return column
    return None


def find_group_column(table: Table, rule: str | None) -> int | None:
    is_column = rule and rule not in ("folder", NO_GROUPS) and re.fullmatch(r"[\w -]+", rule)
    return find_column(table, "group", rule) if is_column else None


def find_label_columns(table: Table, explicit: str | None, reserved: Set[int | None]) -> list[int]:
    """Return one label column, or several 0/1 columns, or none if only metadata remains."""
    keys = table.header_keys
    if explicit and normalize_header(explicit) not in keys and re.search("[,|]", explicit):
        selected = [find_column(table, "label", name) or 0 for name in re.split("[,|]", explicit)]
        if invalid := [i for i in selected if not are_flags(table.collect_flag_texts(i))]:
            raise FinetuneError(
                f"several label columns must hold 0 and 1, and in {table.name} "
                f"{_format_headers(table, invalid)} does not.\n"
                "Name one column with data.label_column=NAME."
            )
        return selected
    if explicit:
        return [find_column(table, "label", explicit) or 0]
    columns = [
        column
        for column, key in enumerate(keys)
        if column not in reserved
        and not _IDENTIFIERS.fullmatch(key)
        and any(not is_embedded_image(cell) and to_text(cell) for cell in table.get_column(column))
    ]
    metadata = {i for i in columns if _METADATA.fullmatch(keys[i]) or keys[i] in IMAGE_HEADERS}
    if not label_studio.is_export(table):
        return _infer_label_columns(table, columns, metadata)
    columns = [i for i in columns if i not in metadata or table.header[i] in table.annotation_names]
    columns = label_studio.select_annotation_columns(table, columns)
    return columns if len(columns) < 2 else _reject_ambiguous(table, columns)


def _reject_ambiguous(table: Table, candidates: list[int]) -> NoReturn:
    raise FinetuneError(
        f"{table.name} has several columns that could be the label: "
        f"{_format_headers(table, candidates)}.\n"
        "Choose one with data.label_column=NAME, or several of 0 and 1 with NAME,NAME."
    )


def _infer_label_columns(table: Table, columns: list[int], metadata: set[int]) -> list[int]:
    keys, known = table.header_keys, find_column(table, "label", None)
    if known is not None and keys[known] == "y" and known - 1 in columns:
        known = None if _X_COORDINATE.search(table.header[known - 1]) else known
    if known is not None and not are_flags(table.collect_flag_texts(known)):
        return [known]
    values = {column: table.collect_flag_texts(column) for column in columns}
    if not table.has_header and len(values.get(0, ())) == len(table.rows):
        del values[0]  # row indices
    # A class with a 0/1 column may have any name, including `camera` and `tag`.
    flags = [i for i in values if are_flags(values[i])]
    flags = flags if table.has_header else [i for i in flags if "" not in values[i]]
    candidates = [i for i in values if i in flags or i not in metadata]
    row_sums = (sum(to_flag_text(row[i]) in TRUE_FLAGS for i in flags) for _, row in table.rows)
    is_one_hot = len(flags) > 2 and all(row_sum == 1 for row_sum in row_sums)
    if known is not None:
        is_class_name = keys[known] not in _LABELS or is_one_hot
        return flags if flags == candidates and len(flags) > 2 and is_class_name else [known]
    if len(candidates) < 2 or flags == candidates or is_one_hot:
        return flags if is_one_hot else candidates
    textual = [i for i in candidates if not all(map(is_number, values[i] - {""}))]
    quantities = [i for i in candidates if keys[i] in _QUANTITIES]
    categorical = {i for i in textual if 2 * len(values[i]) <= len(table.rows)} - {*quantities}
    # A patient's age often accompanies the diagnosis.
    if len(quantities) == 1 and not flags and not (categorical and keys[quantities[0]] == "age"):
        return quantities
    _validate_flags(table, [i for i in candidates if i not in flags])
    if not table.has_header and textual == candidates[:1]:  # a class, then its bounding box
        return textual
    _reject_ambiguous(table, candidates)


def get_remaining_column(table: Table, reserved: Set[int | None]) -> int:
    """Return the only unreserved column of the table at data.path, unless it names groups."""
    columns = [i for i, header in enumerate(table.header) if header and i not in reserved]
    if len(columns) != 1 or re.fullmatch("(patient|lesion)(id)?", table.header_keys[columns[0]]):
        raise _build_missing_error(table, "recognized label column", "data.label_column")
    return columns[0]


def _validate_flags(table: Table, columns: Sequence[int]) -> None:
    """Name the first invalid cell if each of `columns` is nearly a 0/1 column."""
    cells = ([(line, to_flag_text(row[i])) for line, row in table.rows] for i in columns)
    invalid = [[c for c in column if c[1] not in ("0", "1", "-1", "")] for column in cells]
    if table.has_header and all(0 < 4 * len(column) <= len(table.rows) for column in invalid):
        line, text = invalid[0][0]
        raise FinetuneError(
            f'{table.name}, row {line}: "{text}" in the column {table.header[columns[0]]} is '
            "neither 0 nor 1.\nCorrect it, or name the label column with data.label_column=NAME."
        )


def _format_headers(table: Table, indexes: Sequence[int]) -> str:
    return format_list((table.header[index] for index in indexes), 20)


def _build_missing_error(table: Table, expected: str, setting: str) -> FinetuneError:
    header = format_list(filter(None, table.header), 20)
    return FinetuneError(
        f"{table.name} has no {expected}. Its header row is: {header}.\n"
        f"Name the column with {setting}=NAME, or add a header row such as: path,label"
    )
