"""Parquet files and DataFrames, whose cells may hold the images themselves."""

import json
import uuid
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from finetune.data.index import Span
from finetune.data.readers.files.archives import materialize_file
from finetune.data.readers.files.tree import File
from finetune.data.readers.formats.table import Rows, Table
from finetune.errors import FinetuneError, import_extra

_MIN_IMAGE_BYTES = 24  # a shorter value is a label or an id


def is_frame(value: Any) -> bool:
    return hasattr(value, "itertuples") and hasattr(value, "columns")


def read_frame(frame: Any, scratch: Path) -> Table:
    if any(frame.index.names) and not set(frame.index.names) & set(frame.columns):
        frame = frame.reset_index()
    rows = _spill_images(frame.itertuples(index=False, name=None), scratch)
    return Table("the given DataFrame", [*map(str, frame.columns)], rows)


def read_parquet(name: str, file: File, scratch: Path) -> Table:
    arrow, parquet = (import_extra(module, "parquet") for module in ("pyarrow", "pyarrow.parquet"))
    try:
        with parquet.ParquetFile(materialize_file(file, scratch)) as reader:
            schema = reader.schema_arrow
            batches = (batch.to_pydict().values() for batch in reader.iter_batches(256))
            rows = _spill_images((row for b in batches for row in zip(*b, strict=True)), scratch)
        # Hugging Face stores classes as integers, and their names here.
        metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    except (arrow.ArrowException, ValueError, RecursionError) as error:
        raise FinetuneError(f"{name} cannot be read as Parquet: {error}") from error
    classes = {
        column: names
        for column, feature in metadata.get("info", {}).get("features", {}).items()
        if (names := _get_class_names(feature))
    }
    return Table(name, schema.names, rows, classes)


def _get_class_names(feature: Any) -> list[str] | None:
    if isinstance(feature, list):
        return _get_class_names(feature[0])
    return _get_class_names(feature["feature"]) if "feature" in feature else feature.get("names")


def _spill_images(rows: Iterable[Sequence[Any]], scratch: Path) -> Rows:
    """Return the rows, with encoded images moved to disk so that memory does not grow with them."""
    path = str(scratch / uuid.uuid4().hex)
    with Path(path).open("wb") as file:

        def spill(cell: Any) -> Any:
            if isinstance(cell, dict) and "bytes" in cell:
                cell = cell["bytes"] or cell.get("path")
            if isinstance(cell, bytes) and len(cell) >= _MIN_IMAGE_BYTES:
                return Span(path, file.tell(), file.write(cell))
            return cell

        return [(line, [*map(spill, row)]) for line, row in enumerate(rows, 1)]
