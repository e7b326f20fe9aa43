"""Parsing of free-text labels: spelling variants, lists of tags, and numbers."""

import json
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

from finetune.data.index import Index, Sample, normalize_class_name
from finetune.errors import FinetuneError, create_unknown_value_error, format_list

_SEPARATORS = ";|,"
_NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|[.,]\d+)([eE][-+]?\d+)?")
GROUPED_BY_COMMAS = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?")
_GROUPED_BY_DOTS = re.compile(r"[-+]?[1-9]\d{0,2}(\.\d{3})+,\d+")


def map_labels(index: Index, get_label: Callable[[Sample], str | None]) -> Index:
    pairs = ((sample, get_label(sample)) for sample in index.samples)
    samples = [s if label == s.label else replace(s, label=label) for s, label in pairs]
    return replace(index, samples=samples)


def locate_label(index: Index, sample: Sample) -> str:
    """Return the table row or the file that holds the label of `sample`, for an error message."""
    return f"{index.origin}, row {sample.row}" if sample.row else sample.name


def normalize_name(name: str) -> str:
    """Return the key shared by all spellings of `name`. pandas writes 1 as 1.0 beside a NaN."""
    if integer := re.fullmatch(r"(-?\d+)[.,]0{1,2}", name):
        return integer[1]
    # One letter in two cases is two classes, as in a set of handwritten characters.
    return name if len(name) == 1 else re.sub(r"[\s_]+", " ", name).casefold()


def match_spellings(
    index: Index, noun: str, labels: set[str], classes: Sequence[str]
) -> dict[str, str]:
    """Map the `labels` of `index` to the `classes` that they spell. An unknown one is an error."""
    known = {normalize_name(name): name for name in classes} | {name: name for name in classes}
    names = {label: known.get(label) or known.get(normalize_name(label), "") for label in labels}
    if unknown := format_list(sorted(label for label in labels if not names[label])):
        raise FinetuneError(
            f"{index.origin} has {noun} that the model does not know: {unknown}.\n"
            f"It knows {format_list(classes, 20)}. Rename or remove the others."
        )
    return names


def find_output_index(classes: Sequence[str], label: str) -> int:
    """Return the index of `label` in `classes`, in any spelling. An unknown label is an error."""
    if label in classes:
        return classes.index(label)
    if normalize_name(label) not in (keys := [*map(normalize_name, classes)]):
        raise create_unknown_value_error("label", label, classes)
    return keys.index(normalize_name(label))


def find_canonical_spellings(names: Iterable[str]) -> dict[str, str]:
    """Map each name to its most frequent spelling."""
    counts, canonical = Counter(names), {}
    for name in sorted(counts, key=lambda name: (counts[name], name)):
        canonical[normalize_name(name)] = name
    if all(re.fullmatch(r"-?\d+", key) for key in canonical):
        canonical = {key: key for key in canonical}
    return {name: canonical[normalize_name(name)] for name in counts}


def parse_list(label: str) -> list[str] | None:
    """Parse a JSON list or the repr of a Python list. Return None for any other label."""
    if not (label.startswith("[") and label.endswith("]")):
        return None
    with suppress(ValueError, RecursionError):
        return [normalize_class_name(str(item)) for item in json.loads(label)]
    return [item.strip("'\" ") for item in label[1:-1].split(",")]


def detect_separator(labels: Iterable[str]) -> str:
    text = "".join(label for label in labels if parse_list(label) is None)
    return next((separator for separator in _SEPARATORS if separator in text), " ")


def split_tags(label: str, separator: str) -> list[str]:
    items = parse_list(label)
    tags = label.split(separator) if items is None else items
    return [tag for tag in map(str.strip, tags) if tag]


def parse_number(label: str, decimal_comma: bool = True) -> float | None:
    """Return a finite number, or None. "1,250" is 1.25 with `decimal_comma`, and 1250 without."""
    text = re.sub(r"(?<=\d)[\s'](?=\d{3}\b)", "", label.replace("\N{MINUS SIGN}", "-"))
    if GROUPED_BY_COMMAS.fullmatch(text) and not (decimal_comma and _NUMBER.fullmatch(text)):
        text = text.replace(",", "")
    elif _GROUPED_BY_DOTS.fullmatch(text):
        text = text.replace(".", "")
    if not _NUMBER.fullmatch(text):
        return None
    value = float(text.replace(",", "."))
    return value if math.isfinite(value) else None
