"""CSV, TSV, whitespace-separated lists and Excel workbooks."""

import csv
import io
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

from finetune.config.schema import DataConfig
from finetune.data.readers.cells import is_number
from finetune.data.readers.files.archives import FORMAT_ERRORS, validate_expansion
from finetune.data.readers.files.tree import IMAGE_SUFFIXES
from finetune.data.readers.formats.table import (
    IMAGE_HEADERS,
    LABEL_HEADERS,
    Table,
    normalize_header,
    validate_cell_count,
)
from finetune.errors import FinetuneError, format_list

_MAX_HEADER_ROW, _MIN_WORKBOOK_LIMIT = 30, 100 * 10**6
_PATH_FIRST = re.compile(rf"(.+?(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))}))(?:\s+(.*))?", re.I)

Row = list[str]


class _Header(NamedTuple):
    score: tuple[int, ...]  # higher for a more plausible delimiter or sheet
    row_index: int | None


def decode_text(data: bytes) -> str:
    from bs4 import UnicodeDammit

    return UnicodeDammit(data, user_encodings=["utf-8", "cp1252"]).unicode_markup or ""


def read_text(name: str, data: bytes, config: DataConfig) -> Table:
    text = decode_text(data)
    try:
        headers = {char: _find_header(_parse_rows(text, char), config) for char in ",;\t| "}
        delimiter = max(headers, key=lambda delimiter: headers[delimiter].score)
        return _build_table(name, [*_parse_rows(text, delimiter)], headers[delimiter].row_index)
    except csv.Error as error:
        raise FinetuneError(f"{name} cannot be read as a table: {error}.") from error


def _parse_rows(text: str, delimiter: str) -> Iterator[Row]:
    lines = io.StringIO(text, newline=None)
    if delimiter == " ":
        return (_split_at_spaces(line.strip()) for line in lines)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    return ([cell.strip() for cell in row] for row in reader)


def _split_at_spaces(line: str) -> Row:
    """Split `my images/a.jpg 3` or `a.jpg great dane`: both fields may contain spaces."""
    if not line or line.startswith("#"):
        return []
    match = _PATH_FIRST.fullmatch(line.replace('"', ""))
    first, *rest = [match[1], *(match[2] or "").split()] if match else line.split()
    if match and is_number(first.split()[0]) and not rest:  # `3 a.jpg`
        return first.split(maxsplit=1)
    one_label = match and not any(is_number(word) for word in rest[1:])
    return [first, " ".join(rest)] if one_label and rest else [first, *rest]


def read_workbook(name: str, data: bytes, config: DataConfig) -> Table:
    from openpyxl import load_workbook

    def format_cell(cell: Any) -> str:
        padded = isinstance(cell.value, int) and re.fullmatch("0+", cell.number_format or "")
        text = "" if cell.value is None else str(cell.value).strip()
        return text.zfill(padded.end() if padded else 0)

    sheets: list[list[Row]] = []
    try:
        expanded = sum(info.file_size for info in zipfile.ZipFile(io.BytesIO(data)).infolist())
        validate_expansion(name, len(data), expanded, _MIN_WORKBOOK_LIMIT, "Save it as .csv.")
        cell_count = 0
        with warnings.catch_warnings(action="ignore"):  # about styles and extensions
            for sheet in load_workbook(io.BytesIO(data), read_only=True, data_only=True).worksheets:
                sheet.reset_dimensions()  # many programs write stale dimensions
                sheets.append([])
                for row in sheet.iter_rows():
                    cell_count += len(row) + 1
                    validate_cell_count(name, cell_count, expanded // 4)
                    sheets[-1].append([*map(format_cell, row)])
    except (*FORMAT_ERRORS, SyntaxError) as error:
        raise FinetuneError(f"{name} cannot be read as a table: {error}.") from error
    candidates = [(_find_header(rows, config), rows) for rows in sheets or [[]]]
    header, rows = max(candidates, key=lambda candidate: candidate[0].score)
    return _build_table(name, rows, header.row_index)


def _find_header(rows: Iterable[Row], config: DataConfig) -> _Header:
    """Find the row with the most known column names above the first image path."""
    images = {normalize_header(config.image_column)} if config.image_column else IMAGE_HEADERS
    labels = {normalize_header(config.label_column)} if config.label_column else LABEL_HEADERS
    head = enumerate(islice(rows, 2 * _MAX_HEADER_ROW))
    filled = {index: [*filter(None, row)] for index, row in head if any(row)}
    image_rows = [i for i in filled if any(c.lower().endswith(IMAGE_SUFFIXES) for c in filled[i])]
    candidates = [index for index in filled if index < min(image_rows, default=_MAX_HEADER_ROW)]

    def count_matches(index: int) -> int:
        names = set(map(normalize_header, filled[index]))
        return bool(images & names) + bool(labels & names)

    best = max(candidates, key=lambda i: (count_matches(i), len(filled[i]) > 1, -i), default=None)
    if best is not None and image_rows and not count_matches(best):
        is_wide = len(filled[candidates[-1]]) >= min(2, len(filled[image_rows[0]]))
        best = candidates[-1] if is_wide else None
    body = [row for index, row in filled.items() if best is None or index > best]
    is_tabular = 2 * sum(len(row) > 1 for row in body) > len(body)
    known, width = (0, 0) if best is None else (count_matches(best), len(filled[best]))
    return _Header((known, is_tabular and bool(image_rows), is_tabular, width > 1), best)


def _build_table(name: str, rows: list[Row], header_index: int | None) -> Table:
    lines = [(line, row) for line, row in enumerate(rows, 1) if any(row)]
    if not lines:
        raise FinetuneError(f"{name} is empty.")
    if header_index is None:  # one-cell rows above the first wider row are a title
        start = next((i for i, (_, row) in enumerate(lines) if sum(map(bool, row)) > 1), 0)
        return Table.from_ragged_rows(name, None, lines[start:])
    header = rows[header_index]
    body = [(line, row) for line, row in lines if line > header_index + 1 and row != header]
    for line, row in body:
        if any(row[len(header) :]):
            raise FinetuneError(
                f"{name}, row {line} has more cells than the header: {format_list(row)}.\n"
                "Quote each value that contains the delimiter."
            )
    return Table.from_ragged_rows(name, header, body)
