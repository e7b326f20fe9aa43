"""A table whose rows refer to images."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from finetune.config.schema import DataConfig
from finetune.data.index import Sample
from finetune.data.readers.cells import is_embedded_image, to_text
from finetune.data.readers.files.naming import parse_split, resolve_split
from finetune.data.readers.formats.table import IMAGE_HEADERS, Table, normalize_header
from finetune.data.readers.tables import columns
from finetune.data.readers.tables.resolver import NamedFile, PathResolver, Reference
from finetune.errors import FinetuneError

Cells = Sequence[str | None]


@dataclass(eq=False)
class ImageTable:
    """A table, the roles of its columns, and the resolver of its image column."""

    table: Table
    image_column: int
    resolver: PathResolver
    directory: str = ""  # the cells are relative to it, and it to the resolver's tree
    split: str | None = None  # from the table's file name or directory
    label_columns: Sequence[int] = ()
    # The remaining fields are set only for a table that was found in a dataset directory.
    path: str = ""
    region_format: str | None = None  # of its boxes or polygons
    split_column: int | None = None
    row_splits: Sequence[str | None] = ()  # empty if the split column cannot be interpreted
    error: FinetuneError | None = None  # why the label column is undetermined

    @classmethod
    def from_table(
        cls, table: Table, resolver: PathResolver, config: DataConfig, directory: str = ""
    ) -> ImageTable:
        resolve = partial(resolver.find_candidate, directory=directory)
        column = columns.find_image_column(table, config.image_column, resolve)
        is_known = config.image_column or table.header_keys[column] in IMAGE_HEADERS
        first_cell = table.rows[0][1][column]
        has_ids = isinstance(first_cell, str) and not columns.is_image_path(first_cell)
        if table.has_header and not is_known and has_ids and resolve(table.header[column]):
            table = table.demote_header()
        split = resolve_split(parse_split(Path(table.name).stem))
        return cls(table, column, resolver, directory, split)

    @property
    def other_columns(self) -> list[int]:
        indices = range(len(self.table.header))
        return [i for i in indices if i not in (self.image_column, self.split_column)]

    @cached_property
    def row_by_name(self) -> dict[str, int]:
        """The index of each image's last row, by sample name."""
        return dict(self.resolve_rows())

    def resolve_rows(self) -> list[tuple[str, int]]:
        """Return the sample name and index of each row, or no rows if a cell is ambiguous."""
        blanks = [None] * len(self.table.rows)
        labels = [[*map(to_text, self.table.get_column(i))] for i in self.label_columns[:1]]
        with suppress(FinetuneError):
            files = self._resolve_files(labels[0] if labels else blanks, self.row_splits or blanks)
            return [(file[0], index) for index, file in enumerate(files) if file]
        return []

    def get_cells_by_name(self, column: int) -> dict[str, str]:
        rows = self.table.rows
        return {name: to_text(rows[index][1][column]) for name, index in self.row_by_name.items()}

    def get_column_index(self, name: str | None) -> int | None:
        key, keys = normalize_header(name or ""), self.table.header_keys
        return keys.index(key) if key and key in keys else None

    def find_reserved_columns(self, config: DataConfig) -> set[int | None]:
        """Return the image, split and group columns, which cannot be the label."""
        split_column = columns.find_split_column(self.table, config)
        group_column = columns.find_group_column(self.table, config.group)
        return {self.image_column, split_column, group_column}

    def iterate_unlabeled_samples(self) -> Iterator[Sample]:
        """A missing file keeps its row, and is reported when it is decoded."""
        blanks = [None] * len(self.table.rows)
        return iter([sample for sample, _ in self.resolve_samples(blanks, blanks)])

    def resolve_samples(self, labels: Cells, splits: Cells) -> Iterator[tuple[Sample, bool]]:
        """Yield the sample of each row, and whether its image exists."""
        table, paths = self.table, self.image_cells
        reject_line_breaks(table, paths)
        for index, file in enumerate(self._resolve_files(labels, splits)):
            line, cells = table.rows[index]
            if is_embedded_image(cell := cells[self.image_column]):
                file = f"{table.name if os.sep in table.name else ''}#{index}", cell
            path = os.path.join(self.resolver.tree.root, self.directory, paths[index])  # noqa: PTH118
            name, source = file or (path, path)
            yield Sample(name, source, labels[index], splits[index], row=line), bool(file)

    @cached_property
    def image_cells(self) -> list[str]:
        return [*map(_to_path, self.table.get_column(self.image_column))]

    def _resolve_files(self, labels: Cells, splits: Cells) -> list[NamedFile | None]:
        references = [*map(Reference, self.image_cells, splits, labels, strict=True)]
        return self.resolver.resolve_references(references, self.directory, self.split)


def _to_path(cell: Any) -> str:
    """Paths are not Unicode-normalized, since some file systems distinguish the forms."""
    if isinstance(cell, str | os.PathLike):
        return os.fspath(cell)
    return "" if is_embedded_image(cell) else to_text(cell)


def reject_line_breaks(table: Table, cells: Sequence[object]) -> None:
    for (line, _), cell in zip(table.rows, cells, strict=True):
        if isinstance(cell, str) and "\n" in cell.strip():
            raise FinetuneError(f"{table.name}, row {line} has a line break or an unclosed quote.")
