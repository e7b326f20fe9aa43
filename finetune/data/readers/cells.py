"""Conversion of table cells, JSON values, TFRecord features and Python values to label text."""

import json
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from finetune.data.index import Span, normalize_class_name
from finetune.errors import FinetuneError, format_list

# The apostrophe that stops a spreadsheet from evaluating a cell of finetune's CSVs as a formula.
_FORMULA_ESCAPE = re.compile(r"^'(?=\s*[=+\-@])")
TRUE_FLAGS = {"1", "true"}
_FALSE_FLAGS = {"0", "false", ""}
_UNLABELED = {"unlabeled", "unlabelled"}  # Roboflow's column for images without a label


class Selection(list[str]):
    """The names selected for one image: a class if every image has exactly one, otherwise tags."""


Label = str | list[str] | None


def unescape_cell(text: str) -> str:
    return _FORMULA_ESCAPE.sub("", text.strip()).strip()


def to_text(value: Any) -> str:
    """Return a scalar as normalized text. None, NaN and pandas' NA and NaT are empty."""
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    if isinstance(value, str):
        return normalize_class_name(unescape_cell(value))
    if value is None or type(value).__name__ in ("NAType", "NaTType"):
        return ""
    if hasattr(value, "__array__"):
        value = np.asarray(value)[()]
    return "" if isinstance(value, float | np.floating) and np.isnan(value) else str(value)


def to_label(value: Any) -> Label:
    if isinstance(value, set | frozenset):
        value = sorted(map(to_text, value))
    if isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0:
        return [*filter(None, map(to_text, value))]
    return to_text(value) or None


def to_flag_text(value: Any) -> str:
    """Return the lower-case text of `value`, with `1.0` and `1.000e+00` as `1`."""
    return re.sub(r"[.,]0+(e\+?0+)?$", "", to_text(value).lower())


def are_flags(values: set[str]) -> bool:
    return values <= {*TRUE_FLAGS, *_FALSE_FLAGS, "-1"} and values != {""}


def decode_flags(origin: str, names: Sequence[str], rows: Sequence[Any]) -> list[Label]:
    """Return the names whose value is 1 in each row, or None for a blank row.

    -1 means "no" only where nothing else does (CelebA). Beside 0 or blank cells it may mean
    "uncertain" (CheXpert), so that combination is rejected.
    """
    texts = [[*map(to_flag_text, row)] for row in rows]
    values = {text for row in texts if any(row) for text in row}
    if "-1" in values and values & _FALSE_FLAGS:
        uncertain = [name for name, *column in zip(names, *texts, strict=True) if "-1" in column]
        raise FinetuneError(
            f"{origin} has columns that could be the labels, but {format_list(uncertain, 4)} "
            'hold -1 beside 0 or blank cells, so -1 could mean "no" or "uncertain".\n'
            "Replace -1 with 0 or 1, remove those rows, or choose columns without -1 with "
            "data.label_column=NAME,NAME."
        )
    labels: list[Label] = []
    for row in texts:
        selected = Selection(name for name, x in zip(names, row, strict=True) if x in TRUE_FLAGS)
        is_unlabeled = not any(row) or (len(selected) == 1 and selected[0].lower() in _UNLABELED)
        labels.append(None if is_unlabeled else selected)
    return labels


def decode_label_matrix(rows: list[Any], names: list[str] | None = None) -> list[Label] | None:
    """Decode one-hot or multi-hot rows. Return None for any other rows."""
    lists = [label if isinstance(label := to_label(row), list) else [] for row in rows]
    widths = set(map(len, lists))
    if len(widths) != 1 or (width := widths.pop()) < 2:
        return None
    if not are_flags(set(map(to_flag_text, {text for row in lists for text in row}))):
        return None
    return decode_flags("the label matrix", names or [*map(str, range(width))], lists)


def serialize_labels(labels: Sequence[Label]) -> list[str | None]:
    """Serialize `labels`. If any image has a list of tags, every label becomes a JSON list."""
    lists = [label for label in labels if isinstance(label, list)]
    if all(isinstance(label, Selection) and len(label) == 1 for label in lists):
        return [label[0] if isinstance(label, list) else label for label in labels]
    return [
        None if x is None else json.dumps([x] if isinstance(x, str) else x, ensure_ascii=False)
        for x in labels
    ]


def is_number(text: str) -> bool:
    return bool(re.fullmatch(r"[-+]?\d*[.,]?\d+(e[-+]?\d+)?", text, re.I))


def is_embedded_image(cell: Any) -> bool:
    return isinstance(cell, Span | Image.Image) or (isinstance(cell, np.ndarray) and cell.ndim > 1)
