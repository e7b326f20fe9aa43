"""The index: the list of samples that every reader returns, before any image is decoded."""

import io
import re
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from PIL import Image

from finetune.data.targets import Target

SPLITS = ("train", "val", "test")
NO_GROUPS = "none"  # the value of data.group that disables detection
# What a source says of each image. The last three belong to the dense tasks.
LABELS, NORMAL_IMAGES, MASKS, BOXES = "labels", "normal images", "masks", "boxes"
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval", "evaluation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


class Span(NamedTuple):
    """An encoded image inside a larger file."""

    path: str
    offset: int
    length: int
    immutable: bool = False  # whether the file is named after its content


Source = str | Span | bytes | np.ndarray | Image.Image


@dataclass(frozen=True, slots=True, eq=False)
class Sample:
    name: str
    source: Source
    label: str | None = None  # as the source wrote it; only readers and `Task` parse it
    split: str | None = None
    group: str | None = None
    row: int | None = None  # in the table that lists it
    attributes: Mapping[str, str] | None = None  # its row's other cells, by column name
    target: Target | None = None  # the parsed label; None for an unlabeled sample
    digest: bytes = b""  # the hash of its content
    intensity_range: tuple[float, float] | None = None  # its range, if deeper than 8 bits
    hiding_backgrounds: tuple[str, ...] | None = None  # None if it is opaque


class Grouping(NamedTuple):
    """One way to divide the images of a source into groups."""

    description: str  # such as 'the column "patient_id"'
    keys: Mapping[str, str]  # the group of each image that has one, by image name
    rule: str = ""  # the value of data.group that selects an uncertain grouping


@dataclass(frozen=True)
class Index:
    origin: str
    samples: list[Sample] = field(default_factory=list)
    classes: list[str] | None = None  # if the source specifies their order
    free_text: bool = False  # whether labels are table cells, and so may be tags or numbers
    layout: str = ""  # a one-line description of the detected splits, classes and images
    skipped: dict[str, str] = field(default_factory=dict)  # name: reason
    ignored: list[str] = field(default_factory=list)  # files that are not labeled images
    notes: list[str] = field(default_factory=list)  # warnings for the user
    corrections: dict[str, str | None] = field(default_factory=dict)  # name: label, or None to drop
    group_rule: str | None = None  # the value of data.group
    grouping: str = ""  # a description of the source of the samples' groups
    uncertain_groupings: list[Grouping] = field(default_factory=list)  # plausible, but not applied
    annotation: str = LABELS
    has_assumed_labels: bool = False  # all images are taken to be normal, which nothing states


def get_targets(samples: Iterable[Sample]) -> list[Target]:
    """Return the targets of the labeled samples."""
    return [sample.target for sample in samples if sample.target is not None]


def open_source(source: str | Span | bytes) -> BinaryIO:
    if isinstance(source, bytes):
        return io.BytesIO(source)
    if isinstance(source, str):
        return Path(source).open("rb")
    with Path(source.path).open("rb") as file:
        file.seek(source.offset)
        return io.BytesIO(file.read(source.length))


def normalize_class_name(text: str) -> str:
    """Return the NFC form, since file systems and spreadsheets compose accents differently."""
    return unicodedata.normalize("NFC", text.strip())


def sort_naturally(names: Iterable[str]) -> list[str]:
    """Sort embedded numbers by value: 1, 2, 10."""

    def get_sort_key(name: str) -> tuple[list[object], str]:
        chunks = re.split(r"([0-9]+)", name)
        return [int(chunk) if n % 2 else chunk for n, chunk in enumerate(chunks)], name

    return sorted(names, key=get_sort_key)
