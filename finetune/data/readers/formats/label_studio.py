"""Label Studio's JSON, JSON-MIN and CSV exports, which mix annotations with imported task data."""

import ast
import json
import re
from collections import Counter
from contextlib import suppress
from typing import Any

from finetune.data.readers.cells import Label, Selection, to_label, to_text
from finetune.data.readers.formats.table import LABEL_HEADERS, Table
from finetune.errors import FinetuneError

Record = dict[str, Any]
_EXPORT_COLUMNS = {"annotator", "annotation_id", "lead_time"}


def flatten_tasks(records: list[tuple[int, Record]]) -> tuple[list[tuple[int, Record]], set[str]]:
    """Return a row for each distinct annotation of each task, and the annotations' column names.

    Records that are not tasks pass through. Task data that has the name of an annotation is
    renamed `_data_NAME`, as Label Studio's CSV export does.
    """
    rows: list[tuple[int, Record, Record]] = []
    for line, record in records:
        match record.get("data"), record.get("annotations", record.get("completions")):
            case dict(data), list(annotations):
                distinct: list[Record] = []
                for results in map(_collect_results, annotations):
                    if results is not None and results not in distinct:
                        distinct.append(results)
                rows += [(line, data | {"annotation_id": line}, results) for results in distinct]
                rows += [] if distinct else [(line, data, {})]
            case _:
                rows.append((line, record, {}))
    names = {name for _, _, results in rows for name in results}
    return [
        (line, {f"_data_{key}" if key in names else key: x for key, x in data.items()} | results)
        for line, data, results in rows
    ], names


def _collect_results(annotation: Any) -> Record | None:
    if not isinstance(annotation, dict) or annotation.get("was_cancelled"):
        return None
    values: Record = {}
    for result in results if isinstance(results := annotation.get("result"), list) else ():
        if isinstance(result, dict) and "value" in result:
            values.setdefault(str(result.get("from_name", "label")), []).append(result["value"])
    return values


def is_export(table: Table) -> bool:
    return bool(table.annotation_names) or len(_EXPORT_COLUMNS & {*table.header}) > 1


def find_unannotated_rows(table: Table) -> set[int]:
    """Return the indexes of the tasks that nobody annotated, unless that is all of them."""
    if not is_export(table) or "annotation_id" not in table.header:
        return set()
    ids = table.get_column(table.header.index("annotation_id"))
    rows = {index for index, cell in enumerate(ids) if not to_text(cell)}
    return rows if len(rows) < len(ids) else set()


def select_annotation_columns(table: Table, candidates: list[int]) -> list[int]:
    """Filter `candidates` by the evidence that a column was annotated and not imported."""
    header, unannotated = table.header, find_unannotated_rows(table)
    names = table.annotation_names
    if not names and {"id", "annotator"} <= {*header}:  # JSON-MIN's order; the CSV's is sorted
        names = {*header[header.index("id") + 1 : header.index("annotator")]}
    for is_annotation in (
        lambda column: header[column] in names,
        lambda column: not any(to_text(table.rows[row][1][column]) for row in unannotated),
        lambda column: any(_parse_choices(_parse_cell(cell)) for cell in table.get_column(column)),
        lambda column: f"_data_{header[column]}" in header,
        lambda column: header[column] == "choice",  # the image classification template's name
        lambda column: table.annotation_names and table.header_keys[column] in LABEL_HEADERS,
    ):
        candidates = [*filter(is_annotation, candidates)] or candidates
    return candidates


def decode_labels(table: Table, column: int, cells: list[Any]) -> list[Label]:
    """A taxonomy path is named by its last node, or by all nodes if two paths share it."""
    values = [*map(_parse_cell, cells)]
    choices = [*map(_parse_choices, values)]
    leaf_counts = Counter(path[-1] for path in {path for paths in choices for path in paths or ()})
    labels: list[Label] = []
    for (line, _), value, paths in zip(table.rows, values, choices, strict=True):
        match value:
            case _ if paths is not None:
                names = ("/".join(p) if leaf_counts[p[-1]] > 1 else p[-1] for p in paths)
                labels.append(Selection(names))
            case {"rating": scalar} | {"number": scalar} | {"text": [scalar]} if len(value) == 1:
                labels.append(to_label(scalar))
            case dict() | [dict(), *_]:
                raise FinetuneError(
                    f'{table.name}, row {line}: the column "{table.header[column]}" holds regions '
                    f"or other objects, not a label for the whole image: {str(value)[:80]}\n"
                    "Choose another column with data.label_column=NAME."
                )
            case _:
                labels.append(to_label(value))
    return labels


def _parse_cell(cell: Any) -> Any:
    """CSV exports hold structured values as JSON or, in older versions, as Python literals."""
    if isinstance(cell, str) and re.match(r"""\[?\{\s*["']""", cell):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
                cell = parse(cell)
                break
    return cell[0] if isinstance(cell, list) and [*map(type, cell)] == [dict] else cell


def _parse_choices(value: Any) -> list[tuple[str, ...]] | None:
    match value:
        case {"choices": list(paths)} | {"taxonomy": list(paths)} if len(value) == 1:
            return [tuple(map(to_text, p if p and isinstance(p, list) else [p])) for p in paths]
    return None
