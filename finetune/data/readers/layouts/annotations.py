"""Finding annotation files: those that refer to most images of the dataset or of a split.

They are not parsed, only detected, so that none is silently ignored.
"""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from finetune.data.index import SPLIT_NAMES, Span
from finetune.data.linking import group_by_key
from finetune.data.readers.files.naming import is_generic_name, parse_split, split_words
from finetune.data.readers.files.tree import (
    IMAGE_SUFFIXES,
    File,
    Tree,
    get_parent,
    get_stem,
    read_prefix,
)
from finetune.data.readers.layouts.splits import Split
from finetune.data.readers.tables.image_table import ImageTable
from finetune.errors import format_list

SCAN_BYTES = 1 << 17  # read from each end of a file
_SIDECAR_SAMPLE_COUNT, _MAX_SCANS_PER_SUFFIX = 16, 1000
_NUMBER = r"-?\d[\d.]*+(?:e-?\d+)?"
_OTHER_REGIONS = "boxes or polygons"
_REGION_FORMATS = {
    "YOLO": re.compile(r"\A\s*\d+(?:[ \t]+-?(?:[01](?:\.\d+)?|\.\d+)(?:e-?\d+)?){4,}\s*$", re.M),
    "Pascal VOC": re.compile(r"<bndbox>"),
    "CVAT": re.compile(r"<(box|polygon|polyline|points|mask) "),
    "LabelMe": re.compile(r'"shapes"\s*:|<polygon>'),
    "COCO": re.compile(r'"(bbox|segmentation|iscrowd)"\s*:'),
    _OTHER_REGIONS: re.compile(
        r"(?<![a-z])(x_?min|x_?1\b|bbox|bounding.?box|polygon|(rectangle|polygon|brush|keypoint)labels"
        rf'|shape_attributes|coordinates"|encodedpixels)|(?:[ \t,]{{1,8}}+{_NUMBER}){{4}}',
        re.I,
    ),
}
_ARRAY_FORMATS = {
    ".mat": "MATLAB",
    **dict.fromkeys((".npy", ".npz"), "NumPy"),
    **dict.fromkeys((".pkl", ".pickle"), "pickle"),
    **dict.fromkeys((".xls", ".xlsx", ".ods"), "spreadsheet"),
}
_LABEL_WORD = re.compile(
    r"label|(?<![a-z])(class|categor|target|diagnos|ground.?truth|(gt|tags?)(?![a-z]))", re.I
)
_SPLIT_WORD = re.compile(r"(?<![a-z])(split|partition|setid|k?folds?(?![a-z]))", re.I)
_CLASS_LIST = re.compile(
    r"classes|categories|(class|label).?(names?|map|dict|enc|ind|count)|synset|words|stats", re.I
)
# Files that name images but hold no labels: credits, checksums, code, and finetune's outputs.
_IRRELEVANT_WORD = re.compile(
    r"licen[sc]e\w*|licensing|copying|copyrights?|attributions?|credits?|authors|photographers"
    r"|citation|notice|sources|urls|changelog|(check|md|sha)?sums?|md|sha|hash(es)?"
    r"|suspects|predictions|unlabelled"
)
_IRRELEVANT_NAME = re.compile(
    r"(readme|corrections).*|.*submission.*|dicomdir|.*\.(md5|sha\d*|sfv|md|rst|pdf|html?|log|bib"
    r"|py|ipynb|sh|m|xmp|aae|aux\.xml|[tjp][fg]w|dng|cr[23]|nef|arw|mov|mp4|zip|tar|t?gz|tfrec\w*)"
)
_IRRELEVANT_LINE = re.compile(
    r"^[0-9a-f]{32,} [ *]?\S.*\.\w+$|\bCC[- ]?(BY|0)\b|©|copyright|public domain|(photo|image) by ",
    re.I,
)


@dataclass(frozen=True)
class Annotation:
    """A file, or a set of sidecar files, that no reader has used."""

    paths: Sequence[str]
    format: str
    may_hold_labels: bool = False  # image-level labels, as opposed to boxes or masks
    may_hold_splits: bool = False

    def __str__(self) -> str:
        return f"{format_list(self.paths, 1)} ({self.format})"


@dataclass(frozen=True)
class Coverage:
    """Decides whether a set of references covers most of the images, or most of one split's."""

    splits: Sequence[Split]

    @cached_property
    def subsets(self) -> list[set[str]]:
        """The image paths of each split and, last, of the whole dataset."""
        subsets = [set(directory.walk_images()) for _, directory in self.splits]
        return [*subsets, set().union(*subsets)] if subsets[1:] else subsets

    @cached_property
    def stems(self) -> list[set[str]]:
        return [{get_stem(path).lower() for path in paths} for paths in self.subsets]

    @cached_property
    def numbers(self) -> list[set[str]]:
        return [set(map(_extract_numbers, stems)) for stems in self.stems]

    @cached_property
    def directory_names(self) -> set[str]:
        parents = {get_parent(path) for path in self.subsets[-1]}
        return {name for parent in parents for name in parent.lower().split("/")}

    def covers_table(self, table: ImageTable) -> bool:
        references = set(map(table.resolver.tree.get_path, table.row_by_name))
        return any(2 * len(references & subset) > len(subset) for subset in self.subsets)

    def covers_count(self, count: int) -> bool:
        return any(2 * count > len(paths) for paths in self.subsets)

    def covers_stems(self, references: set[str], scale: float = 1) -> bool:
        """`scale` extrapolates from the fraction of a file that was read."""
        return any(2 * scale * len(references & stems) > len(stems) for stems in self.stems)

    def covers_numbers(self, stems: set[str]) -> bool:
        """Match annotation_0001 with image_0001."""
        references = set(map(_extract_numbers, stems)) - {""}
        return any(
            2 * len(references & numbers) > len(numbers) and 2 * len(stems) > len(subset)
            for numbers, subset in zip(self.numbers, self.stems, strict=True)
        )


def is_irrelevant(path: str) -> bool:
    name = posixpath.basename(path).lower()
    tokens = [word for word in split_words(get_stem(name)) if not is_generic_name(word)]
    is_credit = bool(tokens) and all(map(_IRRELEVANT_WORD.fullmatch, tokens))
    return is_credit or bool(_IRRELEVANT_NAME.fullmatch(name))


def is_credit_list(text: str) -> bool:
    """Return whether most lines are checksums or attributions, and the first is not a header."""
    lines = text.splitlines()[:200]
    matches = [bool(_IRRELEVANT_LINE.search(line[:500])) for line in lines if line.strip()]
    is_table = bool(lines) and (re.search("[,;\t|{[]", lines[0]) or _LABEL_WORD.search(lines[0]))
    return 2 * sum(matches) > len(matches) and not is_table


def read_excerpt(file: File) -> tuple[str, float]:
    """Return the text at both ends of `file`, and the ratio of its size to the bytes read."""
    data = read_prefix(file, SCAN_BYTES)
    size = len(data)
    if size == SCAN_BYTES:
        span = file if isinstance(file, Span) else Span(file, 0, Path(file).stat().st_size)
        size, start = span.length, max(SCAN_BYTES, span.length - SCAN_BYTES)
        data += read_prefix(Span(span.path, span.offset + start, size - start), SCAN_BYTES)
    encoding = "utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig"
    return data.decode(encoding, "replace"), size / max(len(data), 1)


def detect_region_format(text: str) -> str | None:
    """Return the format of the boxes, polygons or keypoints in `text`, if it has any."""
    return next((name for name, pattern in _REGION_FORMATS.items() if pattern.search(text)), None)


def is_class_list(path: str) -> bool:
    """Return True for a name such as classes.txt or label_map.pkl, which describes the classes."""
    return bool(_CLASS_LIST.search(get_stem(path)))


def is_label_file_name(path: str) -> bool:
    name = get_stem(path).lower()
    return bool(_LABEL_WORD.search(name) or "anno" in name) and not is_class_list(path)


def is_split_file_name(path: str) -> bool:
    """Return True for train_test_split.txt or list_eval_partition.csv, not for train_split.txt."""
    splits = {parse_split(word) for word in split_words(get_stem(path)) if word != "eval"} - {None}
    return bool(_SPLIT_WORD.search(get_stem(path))) and len(splits) != 1


def find_sidecars(tree: Tree, paths: Iterable[str], coverage: Coverage) -> Iterator[Annotation]:
    """Yield each set of files of one type that match the images by stem or by number."""
    by_suffix: dict[str, dict[str, str]] = defaultdict(dict)
    for path in paths:
        by_suffix[_get_suffix(path)][path] = _strip_image_suffix(get_stem(path).lower())
    for stems in (stems for stems in by_suffix.values() if len(stems) > 1):
        sidecars = [path for path, name in stems.items() if name in coverage.stems[-1]]
        covers_most = coverage.covers_stems(set(stems.values()))
        if not covers_most:
            numbered = [
                path
                for path, name in stems.items()
                if _extract_numbers(name) in coverage.numbers[-1] and not parse_split(name)
            ]
            if covers_most := coverage.covers_numbers({stems[path] for path in numbered}):
                sidecars = numbered
        yield from _describe_sidecars(tree, sidecars, coverage, covers_most)


def scan_files(tree: Tree, paths: Collection[str], coverage: Coverage) -> Iterator[Annotation]:
    """Yield the files that refer to the images by content, or that recur in their directories."""
    image_counts = Counter(get_parent(path) for path in coverage.subsets[-1])
    scan_counts: Counter[str] = Counter()
    for name, group in group_by_key(paths, map(posixpath.basename, paths)).items():
        count = sum(image_counts[get_parent(path)] for path in group)
        # Fewer files of one name are class lists or notes, one for each split.
        if len(group) > 3 and coverage.covers_count(count) and not is_class_list(name):
            yield from _describe_sidecars(tree, group, coverage, covers_most=True)
            continue
        scan_counts[suffix := _get_suffix(name)] += 1
        is_relevant = is_label_file_name(name) or is_split_file_name(name)
        if is_relevant or scan_counts[suffix] <= _MAX_SCANS_PER_SUFFIX:
            yield from filter(None, (_scan_file(tree, path, coverage) for path in group))


def _describe_sidecars(
    tree: Tree, paths: list[str], coverage: Coverage, covers_most: bool
) -> Iterator[Annotation]:
    if len(paths) < 2:
        return
    sample = paths[:: len(paths) // _SIDECAR_SAMPLE_COUNT + 1]
    texts, suffix = [read_excerpt(tree.files[path])[0] for path in sample], _get_suffix(paths[0])
    # Images without objects have no file, so boxes count however few images have them.
    if region_format := next(filter(None, map(detect_region_format, texts)), None):
        yield Annotation(paths, region_format)
    elif covers_most and not all(map(is_credit_list, texts)):
        # A key such as "label" recurs in most files, unlike a word of a caption.
        has_label_key = 2 * sum(bool(_LABEL_WORD.search(text)) for text in texts) > len(texts)
        names = {name for path in sample for name in get_parent(path).lower().split("/")}
        names = names - coverage.directory_names | {get_stem(path).lower() for path in sample}
        has_label_name = any(map(_LABEL_WORD.search, names - coverage.stems[-1]))
        has_labels = suffix == ".cls" or has_label_key or has_label_name
        # An empty file is YOLO's background image.
        has_labels = has_labels and any(map(str.strip, texts))
        yield Annotation(paths, f"{_get_format(suffix)} sidecar files", has_labels)


def _scan_file(tree: Tree, path: str, coverage: Coverage) -> Annotation | None:
    text, scale = read_excerpt(tree.files[path])
    suffix, has_labels = _get_suffix(path), is_label_file_name(path)
    has_splits = is_split_file_name(path) or parse_split(get_stem(path)) in ("val", "test")
    if suffix in _ARRAY_FORMATS:  # usually compressed, so the name is the only evidence
        is_relevant = has_labels or has_splits or (suffix == ".mat" and not is_class_list(path))
        annotation = Annotation([path], _get_format(suffix), has_labels, has_splits)
        return annotation if is_relevant else None
    if is_credit_list(text):
        return None
    # Tokens with and without spaces. A short number refers to an image only with an extension.
    text_tokens = re.findall(r"[\w .()+-]+", text.lower()) + re.findall(r"[\w.-]+", text.lower())
    tokens = {token for token in map(str.strip, text_tokens) if token[4:] or not token.isdecimal()}
    names = set(map(_strip_image_suffix, tokens))
    # A list of held-out images covers only a fraction of the dataset.
    by_name = coverage.covers_stems(names, scale * (10 if has_splits else 1))
    line_count, tolerance = len(text.strip().splitlines()) * scale, 0.1 if scale > 1 else 0
    by_position = (has_labels or has_splits) and any(
        len(subset) > 7 and abs(line_count - len(subset)) <= 1 + tolerance * len(subset)
        for subset in coverage.subsets
    )
    has_images = by_name or any(token.endswith(IMAGE_SUFFIXES) for token in tokens)
    may_hold_regions = has_images and not is_split_file_name(path)
    region_format = detect_region_format(text) if may_hold_regions else None
    if region_format and (by_name or region_format != _OTHER_REGIONS or has_labels):
        return Annotation([path], region_format)
    if not (by_name or by_position):
        return None
    has_splits = has_splits or len({SPLIT_NAMES.get(token) for token in tokens} - {None}) > 1
    other_words = names - coverage.stems[-1] - coverage.directory_names
    has_labels = has_labels or any(map(_LABEL_WORD.search, other_words))
    return Annotation([path], _get_format(suffix), has_labels, has_splits)


def _get_suffix(path: str) -> str:
    return posixpath.splitext(path)[1].lower()


def _get_format(suffix: str) -> str:
    return _ARRAY_FORMATS.get(suffix) or suffix[1:].upper() or "text"


def _strip_image_suffix(name: str) -> str:
    return name.rpartition(".")[0] if name.endswith(IMAGE_SUFFIXES) else name


def _extract_numbers(name: str) -> str:
    return " ".join(digits.lstrip("0") or "0" for digits in re.findall(r"\d+", name))
