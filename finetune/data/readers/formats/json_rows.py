"""JSON and JSON Lines: records, a map from image to label, or Label Studio tasks."""

import json
import re
from collections.abc import Iterator
from typing import Any

from finetune.data.readers.formats.label_studio import flatten_tasks
from finetune.data.readers.formats.table import Table, validate_cell_count
from finetune.errors import FinetuneError

_MAX_DEPTH = 100
_NON_SPACE = re.compile(r"\S")


def read_json(name: str, text: str) -> Table:
    values = [*_parse_values(name, text)]
    if not values:
        raise FinetuneError(f"{name} is empty.")
    if len(values) == 1 and (isinstance(values[0][1], list) or name.lower().endswith(".json")):
        values = [*enumerate(_extract_records(values[0][1]), 1)]
    if not values or not all(isinstance(value, dict) for _, value in values):
        raise FinetuneError(
            f"{name} is not a list of images and their labels.\n"
            'Expected records such as {"path": "a.jpg", "label": "cat"}.'
        )
    records, annotation_names = flatten_tasks(values)
    header = [*dict.fromkeys(key for _, record in records for key in record)]
    validate_cell_count(name, len(records) * len(header), len(text))
    rows = [(line, [*map(record.get, header)]) for line, record in records]
    return Table(name, header, rows, annotation_names=annotation_names)


def _parse_values(name: str, text: str) -> Iterator[tuple[int, Any]]:
    """Yield each of the concatenated JSON values in `text`, with its line number."""
    decoder, start, end, line = json.JSONDecoder(), 0, 0, 1
    while token := _NON_SPACE.search(text, end):
        line, start = line + text.count("\n", start, token.start()), token.start()
        try:
            value, end = decoder.raw_decode(text, start)
            _validate_depth(value)
        except ValueError as error:
            raise FinetuneError(f"{name} is not valid JSON: {error}.") from error
        except RecursionError as error:
            raise FinetuneError(
                f"{name} is nested over {_MAX_DEPTH} levels deep.\nExpected a flat list of records."
            ) from error
        yield line, value


def _validate_depth(value: Any, depth: int = 0) -> None:
    if depth > _MAX_DEPTH:
        raise RecursionError
    if isinstance(value, dict | list):
        for child in value.values() if isinstance(value, dict) else value:
            _validate_depth(child, depth + 1)


def _extract_records(value: Any) -> list[Any]:
    if not isinstance(value, dict):
        return value if isinstance(value, list) else []
    lists = [x for x in value.values() if isinstance(x, list) and x and isinstance(x[0], dict)]
    if lists:
        return lists[0] if len(lists) == 1 else []
    return [
        {"path": key, **(item if isinstance(item, dict) else {"label": item})}
        for key, item in value.items()
    ]
