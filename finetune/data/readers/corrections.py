"""`data.corrections`: a table that relabels or drops images without modifying their files."""

import json
import os
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from finetune.config.schema import DataConfig
from finetune.data.index import Index
from finetune.data.linking import group_by_key
from finetune.data.readers.cells import Label, is_number, serialize_labels, to_label, to_text
from finetune.data.readers.formats.by_suffix import open_table
from finetune.data.readers.tables.columns import find_column
from finetune.errors import FinetuneError, format_list


def apply_corrections(index: Index, file: str, directories: Sequence[str], scratch: Path) -> Index:
    """Apply `file`. Its paths are sample names, or relative to `directories` or `file`."""
    if not Path(file).is_file():
        raise FinetuneError(f"data.corrections={file} is not a file.")
    table = open_table(file, file, DataConfig(), scratch)
    path, label = (find_column(table, role, None) for role in ("image", "label"))
    if path is None or label is None:
        raise FinetuneError(
            f"{file} needs the header row path,label. It has: {format_list(table.header)}."
        )
    names = {_normalize_path(sample.name): sample.name for sample in index.samples}
    bases = ["", *directories, str(Path(file).parent), str(Path.cwd())]
    normalize_label = _build_label_normalizer({s.label for s in index.samples if s.label})
    changes: dict[str, tuple[int, str | None]] = {}
    unmatched = []
    for line, cells in table.rows:
        cell = to_text(cells[path]).replace("\\", "/")
        candidates = (_normalize_path(os.path.join(base, cell)) for base in bases)  # noqa: PTH118
        if not (name := next((name for name in candidates if name in names), None)):
            unmatched.append(f'"{cell}" (row {line})')
            continue
        new_label = normalize_label(to_label(cells[label]))
        first, previous = changes.setdefault(name, (line, new_label))
        if previous != new_label:
            raise FinetuneError(
                f"{file} gives {cell} different labels in rows {first} and {line}. Keep one."
            )
    if unmatched:
        raise FinetuneError(
            f"{file} names images that {index.origin} does not have: {format_list(unmatched, 3)}.\n"
            "Correct these paths, or remove their rows."
        )
    samples = [
        replace(sample, label=change[1]) if change else sample
        for sample in index.samples
        if not (change := changes.get(_normalize_path(sample.name))) or change[1]
    ]
    dropped_count = len(index.samples) - len(samples)
    relabeled_count = sum(bool(new_label) for _, new_label in changes.values())
    summary = f"{Path(file).name} relabels {relabeled_count:,} images and drops {dropped_count:,}"
    applied = {names[name]: new_label for name, (_, new_label) in changes.items()}
    return replace(index, samples=samples, layout=f"{index.layout}; {summary}", corrections=applied)


def _normalize_path(name: str) -> str:
    return unicodedata.normalize("NFC", os.path.normpath(name).replace("\\", "/"))


def _build_label_normalizer(labels: set[str]) -> Callable[[Label], str | None]:
    """Match labels to existing ones: a spreadsheet saves `007` as 7 and `true` as TRUE."""

    def get_comparison_key(text: str) -> str | float:
        return float(text) if is_number(text) and "," not in text else text.casefold()

    known = group_by_key(labels, map(get_comparison_key, labels))
    are_lists = bool(labels) and all(map(_is_list, labels))

    def normalize_label(label: Label) -> str | None:
        if isinstance(label, str) and are_lists and not _is_list(label):
            label = [*filter(None, map(to_text, label.split(";")))]
        if isinstance(label, str) and len(matches := known.get(get_comparison_key(label), [])) == 1:
            return matches[0]
        return serialize_labels([label])[0]

    return normalize_label


def _is_list(text: str) -> bool:
    try:
        return text.startswith("[") and isinstance(json.loads(text), list)
    except ValueError, RecursionError:
        return False
