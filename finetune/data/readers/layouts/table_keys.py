"""Tables whose rows refer to images indirectly: by directory, or by another table's ids."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from finetune.data.readers.cells import to_text
from finetune.data.readers.files.tree import group_by_directory
from finetune.data.readers.formats.table import LABEL_HEADERS, Table

Keys = Mapping[str, Sequence[str]]  # a cell's text: the paths of the images that it refers to
_ID_HEADER = re.compile(r".*(id|dir|directory|folder|patient|study|subject|case)")
_GROUP_HEADER = re.compile(r"(patient|subject|lesion)(id)?")


def index_directories(paths: Sequence[str]) -> Keys:
    """Map each directory, by every suffix of its path, to the images below it."""
    keys: dict[str, list[str]] = defaultdict(list)
    for parent, images in group_by_directory(paths).items():
        names = parent.split("/")
        # The last three components identify a study. More would be quadratic in the depth.
        for key in {
            "/".join(names[start:end])
            for end in range(1, len(names) + 1)
            for start in range(max(0, end - 3), end)
        }:
            keys[key] += images
    keys.pop("", None)
    return keys


def resolve_keys(table: Table, keys: Keys) -> Table | None:
    """Return `table` with a row for each image, if a column's cells are distinct `keys`."""
    if any(isinstance(cell, list) for _, row in table.rows[:1] for cell in row):
        return None  # {"cat": ["a.jpg", "b.jpg"]} lists a class's images
    for column, (header, key) in enumerate(zip(table.header, table.header_keys, strict=True)):
        sample = table.sample_rows()
        if 2 * sum(bool(_find_images(cells[column], keys)) for cells in sample) <= len(sample):
            continue
        cells = [*map(to_text, table.get_column(column))]
        has_label = not LABEL_HEADERS.isdisjoint(table.header_keys)
        is_class_column = key in LABEL_HEADERS or (key == "name" and not has_label)
        if is_class_column or len(set(cells)) < len(cells):
            continue
        if table.has_header and _find_images(header, keys):
            table = table.demote_header()
        elif table.has_header and cells[0].isdecimal() and not _ID_HEADER.fullmatch(key):
            continue  # a counter, such as `epoch`
        rows = [
            (line, [*row[:column], path, *row[column + 1 :], row[column]])
            for line, row in table.rows
            for path in _find_images(row[column], keys)
        ]
        if len({row[column] for _, row in rows}) < len(rows):
            continue  # the keys overlap
        if not table.has_header:
            return replace(table, rows=[(line, row[:-1]) for line, row in rows])
        # The key stays as an attribute, since it may identify a patient.
        key_header = header if _GROUP_HEADER.fullmatch(key) else ""
        names = [*table.header[:column], "path", *table.header[column + 1 :], key_header]
        return replace(table, header=names, rows=rows)
    return None


def _find_images(cell: object, keys: Keys) -> Sequence[str]:
    """Leading components may be another machine's, so fewer of them are tried in turn."""
    names = to_text(cell).replace("\\", "/").strip("/").split("/")
    suffixes = ("/".join(names[-count:]) for count in (3, 2, 1) if count > 1 or len(names) < 3)
    return next(filter(None, map(keys.get, suffixes)), ())
