"""The typed targets of samples. `str(target)` is the text that a run's files store."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import xxhash

LABEL_SEPARATOR = ";"
IGNORE_INDEX = 255  # in a mask
NORMAL, ANOMALOUS = "normal", "anomalous"
OBJECT, DIFFICULT, CROWD = 0, 1, 2  # the kinds of box; the last two need not be found


@dataclass(frozen=True, slots=True)
class ClassLabel:
    """Exactly one class."""

    name: str

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True, slots=True)
class LabelSet:
    """Any number of labels, in sorted order."""

    names: tuple[str, ...]

    def __str__(self) -> str:
        return LABEL_SEPARATOR.join(self.names)


@dataclass(frozen=True, slots=True)
class Value:
    """One real number, in the user's units."""

    value: float

    def __str__(self) -> str:
        return repr(self.value)


class MaskClass(NamedTuple):
    name: str
    color: int | None = None  # 0xRRGGBB, if the masks have one for it


@dataclass(frozen=True)
class Mask:
    """A class for each pixel. The pixels are read on demand."""

    digest: str
    legend: Mapping[int, MaskClass] = field(compare=False)  # of the whole data set, by index
    read: Callable[[], np.ndarray] = field(compare=False)  # uint8 indices, as the image is upright
    shape: tuple[int, ...] = field(compare=False)
    areas: Mapping[int, int] = field(compare=False)  # in pixels, by index
    perimeters: Mapping[int, int] = field(compare=False)

    def __str__(self) -> str:
        return LABEL_SEPARATOR.join(self.legend[index].name for index in self.areas) or "no class"


@dataclass(frozen=True, eq=False)
class Boxes:
    names: tuple[str, ...]
    corners: np.ndarray  # (n, 4): x_min, y_min, x_max and y_max, as fractions of the upright image
    kinds: np.ndarray  # (n,): OBJECT, DIFFICULT or CROWD

    @cached_property
    def digest(self) -> str:
        text = repr((self.names, self.corners.round(4).tolist(), self.kinds.tolist()))
        return xxhash.xxh3_128_hexdigest(text.encode())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Boxes) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __str__(self) -> str:
        return format_counts(Counter(self.names))


@dataclass(frozen=True, slots=True)
class StoredRegions:
    """What a run keeps of a mask or of boxes. The image's summary has what the metrics need."""

    text: str
    digest: str

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True, slots=True)
class AnomalyLabel:
    is_anomalous: bool
    mask: Mask | None = None  # of the defects

    def __str__(self) -> str:
        return ANOMALOUS if self.is_anomalous else NORMAL


type Target = ClassLabel | LabelSet | Value | Mask | Boxes | StoredRegions | AnomalyLabel


def format_counts(counts: Mapping[str, int]) -> str:
    """Return text such as "2 fish;1 shark"."""
    items = (f"{count} {name}" for name, count in sorted(counts.items()) if count)
    return LABEL_SEPARATOR.join(items) or "no objects"


def is_anomalous(target: Target | None) -> bool:
    return isinstance(target, AnomalyLabel) and target.is_anomalous


def hash_regions(target: Target | None) -> str | None:
    """Return the digest of a target's mask or boxes, which its text does not identify."""
    regions = target.mask if isinstance(target, AnomalyLabel) else target
    return regions.digest if isinstance(regions, Mask | Boxes) else None
