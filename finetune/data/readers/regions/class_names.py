"""The files that name the classes of masks and of YOLO labels, such as classes.txt."""

import re
from typing import NamedTuple

from finetune.data.index import normalize_class_name
from finetune.data.readers.regions.source import RegionSource
from finetune.errors import FinetuneError, format_list

_FILE_NAME = re.compile(
    r"_?(class(es|_?names|_?list|_?dict)|label(s|_?map|_?names|_?colors))\.(txt|csv)|.*\.(names|labels)"
)
_COLOR = re.compile(r"(?<![\w.])(\d+)[ ,;\t]+(\d+)[ ,;\t]+(\d+)(?![\w.])")
_INDEXED = re.compile(r"(\d+)\s*[\s:,;=]\s*(.+)")
_HEADER = re.compile(r"#.*|__ignore__|(name|class|label|id|index|pixel value)\s*[,;\t].*", re.I)


class ClassNames(NamedTuple):
    origin: str
    by_index: dict[int, str]
    by_color: dict[int, str]  # 0xRRGGBB


def read_class_names(source: RegionSource) -> ClassNames:
    """Return data.classes, or else the names in the topmost class list, or else none."""
    if names := source.config.classes:
        return _check_unique(ClassNames("data.classes", dict(enumerate(map(str, names))), {}))
    paths = [p for p in source.tree.other_paths if _FILE_NAME.fullmatch(p.lower().split("/")[-1])]
    if not paths:
        return ClassNames("", {}, {})
    path = min(paths, key=lambda path: (path.count("/"), "class" not in path.lower()))
    lines = (normalize_class_name(line) for line in source.read_text(path).splitlines())
    rows = [line for line in lines if line and not _HEADER.fullmatch(line)]
    patterns = (_COLOR.search, _INDEXED.fullmatch)
    if rows[2:] and any(not match(rows[0]) and all(map(match, rows[1:])) for match in patterns):
        rows = rows[1:]  # a header
    origin, by_color = source.tree.get_name(path), {}
    if all(colors := [*map(_COLOR.search, rows)]):
        rows = [_COLOR.sub("", row, 1).strip(" ,;:\t") for row in rows]
        codes = (int.from_bytes([min(int(x), 255) for x in c.groups()]) for c in colors if c)
        by_color = dict(zip(codes, rows, strict=True))
    indexed = {int(match[1]): match[2] for match in map(_INDEXED.fullmatch, rows) if match}
    is_indexed = len(indexed) == len(rows) and min(indexed, default=0) <= 1
    return _check_unique(
        ClassNames(origin, indexed if is_indexed else dict(enumerate(rows)), by_color)
    )


def _check_unique(names: ClassNames) -> ClassNames:
    values = [*names.by_index.values()]
    if repeated := sorted({name for name in values if values.count(name) > 1}):
        raise FinetuneError(
            f"{names.origin} repeats {format_list(repeated)}. Name each class once."
        )
    return names
