"""The table that every format is read into, and the conventional column names."""

import re
from collections.abc import Sequence, Set
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from finetune.data.index import normalize_class_name
from finetune.data.readers.cells import to_flag_text, to_text
from finetune.errors import FinetuneError

Rows = Sequence[tuple[int, Sequence[Any]]]  # (line number, cells)
# Earlier groups win. Two names from one group are ambiguous.
COLUMN_NAMES = {
    "image": (
        "path filepath imagepath imgpath file filename fname image img imagename imagefile photo",
        "paths filepaths filenames files images imgname imagefilename picture",
        "imageid imgid",
        "id name",
    ),
    "label": (
        "label labels class classname category",
        "target species breed diagnosis tag",
        "tags classes categories choice dx findinglabels labelname",
        "classid labelid categoryid",
        "y",
    ),
    "split": ("split set subset partition isvalid",),
}
IMAGE_HEADERS = set(" ".join(COLUMN_NAMES["image"]).split())
LABEL_HEADERS = set(" ".join(COLUMN_NAMES["label"]).split())


@dataclass(frozen=True)
class Table:
    name: str
    header: list[str]
    rows: Rows  # as wide as the header
    classes: dict[str, list[str]] = field(default_factory=dict)  # class names of integer columns
    has_header: bool = True
    annotation_names: Set[str] = frozenset()  # columns that hold Label Studio annotations

    @classmethod
    def from_ragged_rows(cls, name: str, header: list[str] | None, rows: Rows) -> Table:
        """Pad `rows` to one width. Without a `header`, the columns are named 1, 2, 3 and so on."""
        lengths = [len(cells) for _, cells in rows]
        names = header or [str(number + 1) for number in range(max(lengths))]
        validate_cell_count(name, len(rows) * len(names), 20 * sum(lengths))
        padded = [(line, [*cells, *[""] * (len(names) - len(cells))]) for line, cells in rows]
        return cls(name, names, padded, has_header=bool(header))

    def get_column(self, index: int) -> list[Any]:
        return [cells[index] for _, cells in self.rows]

    def collect_flag_texts(self, index: int) -> set[str]:
        return set(map(to_flag_text, set(map(to_text, self.get_column(index)))))

    def sample_rows(self, max_count: int = 40) -> list[Sequence[Any]]:
        """Return the cells of evenly spaced rows."""
        return [cells for _, cells in self.rows[:: len(self.rows) // max_count + 1]]

    def demote_header(self) -> Table:
        """Return a headerless table, for when the first data row was mistaken for a header."""
        first_row = (self.rows[0][0] - 1, self.header)
        return Table.from_ragged_rows(self.name, None, [first_row, *self.rows])

    @cached_property
    def header_keys(self) -> list[str]:
        return [*map(normalize_header, self.header)]


def validate_cell_count(name: str, cell_count: int, content_size: int) -> None:
    """Reject a table that is mostly padding, since a small file could otherwise fill the memory."""
    if cell_count > (limit := 2_000_000 + content_size):
        raise FinetuneError(
            f"{name} spans over {limit:,} cells, nearly all of them empty.\n"
            "Delete the stray rows and columns."
        )


def normalize_header(header: str) -> str:
    return re.sub(r"[\W_]+", "", normalize_class_name(header)).casefold()
